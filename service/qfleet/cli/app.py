"""The application that commands add themselves to, and the parameters that they share."""

from enum import StrEnum
from typing import Annotated

import typer

app = typer.Typer(
    help="Distributed deep Q-learning on Ray.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class WhichPolicy(StrEnum):
    best = "best"
    latest = "latest"


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Redis = Annotated[
    str | None,
    typer.Option(
        "--redis",
        metavar="URL",
        envvar="QFLEET_REDIS",
        help="The Redis run board, on which a run's name is the last part of its folder.",
    ),
]
