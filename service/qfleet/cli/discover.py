"""`qfleet discover`."""

import sys
from typing import Annotated

import typer

from qfleet.cli.app import Redis, app
from qfleet_core.errors import BadInputError


@app.command()
def discover(
    redis: Redis = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="The port.")] = 9465,
) -> None:
    """Serve the live runs on a Redis run board to Prometheus, as HTTP service discovery."""
    if redis is None:
        raise BadInputError("`qfleet discover` needs --redis URL.")
    from qfleet.monitoring import discovery
    from qfleet.runs.boards.redis import RedisServer

    board = RedisServer(redis)
    board.runs()  # a wrong URL or password is said now
    with discovery.server(board.runs, host, port) as server:
        print(f"Runs in {board} are at http://{host}:{server.server_port}/", file=sys.stderr)
        server.serve_forever()
