"""`qfleet status` and `qfleet runs`."""

import json

from qfleet.cli.app import Json, Redis, Run, app
from qfleet_core.errors import BadInputError


@app.command()
def status(run: Run, as_json: Json = False, redis: Redis = None) -> None:
    """Show how a run is doing, or how it ended."""
    from qfleet.monitoring import terminal
    from qfleet.runs import control

    found = control.read_status(run, redis=redis)
    if as_json:
        print(found.model_dump_json())
        return
    for label, value in [*terminal.rows(found), *(("notice", notice) for notice in found.notices)]:
        print(f"{label:<12}{value}")


@app.command()
def runs(redis: Redis = None, as_json: Json = False) -> None:
    """List the runs on a Redis run board."""
    if redis is None:
        raise BadInputError("`qfleet runs` needs --redis URL.")
    from qfleet.monitoring import terminal
    from qfleet.runs.boards.redis import RedisServer

    found = RedisServer(redis).runs()
    if as_json:
        print(
            json.dumps([{"name": name, **s.model_dump(mode="json")} for name, s in found.items()])
        )
        return
    width = max(map(len, found), default=0)
    for name, each in found.items():
        print(f"{name:<{width}}  {each.state:<8}  {each.env_id}  {terminal.line(each)}")
