"""`qfleet submit`."""

import sys
from typing import Annotated

import typer

from qfleet.cli.app import FromRun, Overrides, Redis, Source, app
from qfleet_core.errors import require_extra

_LISTED = 30


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _list(heading: str, entries: dict[str, str], most: int | None) -> list[str]:
    lines = [heading, *(f"  {name}  ({note})" for name, note in list(entries.items())[:most])]
    if most and len(entries) > most:
        lines.append(f"  and {len(entries) - most:,} more, which --dry-run lists")
    return lines


@app.command()
def submit(
    config: Source,
    address: Annotated[
        str, typer.Option(metavar="URL", help="The Jobs API, such as http://127.0.0.1:8265.")
    ],
    out: Annotated[
        str, typer.Option(metavar="RUN", help="A bucket URL, or an absolute path on the head.")
    ],
    overrides: Overrides = None,
    redis: Redis = None,
    from_run: FromRun = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's id and return.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be uploaded, and send nothing.")
    ] = False,
) -> None:
    """Train as a Ray job that carries this folder. The same command resumes."""
    require_extra("jobs", "`qfleet submit`", "aiohttp", "pathspec")
    from qfleet.capacity import memory
    from qfleet.cloud import jobs

    job = jobs.prepare(config, overrides or [], out, redis, from_run)
    server = None if dry_run else jobs.JobServer(address)
    upload, most = job.upload, None if dry_run else _LISTED
    sizes = {name: f"{size:,} bytes" for name, size in upload.sizes.items()}
    total = memory.size(sum(upload.sizes.values()))
    lines = _list(f"To upload from {upload.folder}, {total} in all:", sizes, most)
    if redis:
        lines.append("  and the URL in --redis or QFLEET_REDIS, with any password")
    if upload.left_out:
        lines += _list("Left out:", upload.left_out, most)
    if server is None:
        print(*lines, sep="\n")
        return
    _say("\n".join(lines))
    job_id = server.submit(job)
    if detach:
        print(job_id)
        return
    try:
        _say(f"Submitted {job_id}. Ctrl-C leaves it running.")
        code = server.follow(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        _say(f"\nStill running. `ray job stop --address {address} {job_id}` saves and ends it.")
        code = 130
    raise typer.Exit(code)
