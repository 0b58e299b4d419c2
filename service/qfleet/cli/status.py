"""`qfleet status`."""

from qfleet.cli.app import Json, Run, app


@app.command()
def status(run: Run, as_json: Json = False) -> None:
    """Show how a run is doing, or how it ended."""
    from qfleet import display
    from qfleet.run_folder import RunFolder

    found = RunFolder(run).status()
    if as_json:
        print(found.model_dump_json())
    else:
        print("\n".join(f"{label:<12}{value}" for label, value in display.rows(found)))
