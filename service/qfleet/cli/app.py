"""The application that commands add themselves to, and the parameters that they share."""

import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Literal

import typer

from qfleet.cli.completion import config_keys, preset_names

app = typer.Typer(
    help="Distributed deep Q-learning on Ray.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    epilog="Start with: qfleet train cartpole",
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"qfleet {version('qfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


def prints_to_stderr() -> AbstractContextManager[object]:
    """Keeps whatever an environment prints out of a command's result."""
    return redirect_stdout(sys.stderr)


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Run the code that someone else's run stores or names.")
]
Redis = Annotated[
    str | None,
    typer.Option(
        "--redis",
        metavar="URL",
        envvar="QFLEET_REDIS",
        help="The Redis run board, on which a run's name is the last part of its folder.",
    ),
]
Which = Annotated[Literal["best", "latest"], typer.Option(help="Which policy.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as seed=1.", autocompletion=config_keys),
]
Source = Annotated[
    str,
    typer.Argument(help="A preset, a YAML file or a Gymnasium id.", autocompletion=preset_names),
]
FromRun = Annotated[
    str | None, typer.Option("--from", metavar="RUN", help="Start from this run's weights.")
]
