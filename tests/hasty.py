"""Run as a program, this is a `qfleet` that shows its status five times a second."""

from qfleet import cli

SHOW_EVERY_SECONDS = 0.2


def main():
    from qfleet.training import supervisor

    supervisor._SHOW_EVERY_SECONDS = SHOW_EVERY_SECONDS
    cli.main()


if __name__ == "__main__":
    main()
