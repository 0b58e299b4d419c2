"""`qfleet.report`: runs side by side, on one page that needs nothing else."""

import os
from collections.abc import Sequence
from pathlib import Path

from qfleet.runs.storage import Location
from qfleet_core.errors import BadInputError, require_extra


def report(
    runs: Location | Sequence[Location],
    out: Location = "report.html",
    *,
    pngs: Location | None = None,
) -> Path:
    """Writes the page, and each chart into the folder `pngs` if given. Returns the page's path.

    Each of `runs` is a run or a folder of runs. They are only read: none of their code is imported.
    """
    require_extra("plots", "A report", "matplotlib", "jinja2")
    from qfleet.capacity.host import refusing
    from qfleet.results.reporting.page import write_page
    from qfleet.results.reporting.records import read_records
    from qfleet.results.reporting.variants import group

    path = Path(out).expanduser()
    if any("://" in os.fspath(place) for place in (out, pngs or "")):
        raise BadInputError("A report is written to this machine: give --out and --pngs as paths.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise BadInputError(f"--out {out} should end in .html.")
    records = read_records([runs] if isinstance(runs, str | os.PathLike) else runs)
    with refusing(f"The report {out} cannot be written"):
        write_page(group(records), path, None if pngs is None else Path(pngs).expanduser())
    return path
