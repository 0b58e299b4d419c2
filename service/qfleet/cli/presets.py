"""`qfleet presets`."""

from typing import Annotated

import typer

from qfleet.cli import completion
from qfleet.cli.app import app


@app.command("presets")
def show_presets(
    name: Annotated[
        str | None,
        typer.Argument(
            help="Print this one in full, as YAML.", autocompletion=completion.preset_names
        ),
    ] = None,
) -> None:
    """List the presets, or print one."""
    from qfleet.settings import presets

    if name is None:
        print("\n".join(f"{each:<13}{presets.summary(each)}" for each in presets.names()))
        return
    from qfleet.settings import sources
    from qfleet_core import config_text

    print(f"# {presets.summary(name)}\n{config_text.dump(sources.preset_config(name))}", end="")
