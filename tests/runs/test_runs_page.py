"""docs/runs.md lists the status fields. Run this file to rewrite its table."""

import re
from pathlib import Path

from qfleet.runs.status import Status

PAGE = Path(__file__).parents[2] / "docs/runs.md"


def page():
    fields = Status.model_fields | Status.model_computed_fields
    rows = [f"| `{name}` | {field.description} |\n" for name, field in fields.items()]
    table = f"<!-- fields -->\n| Field | Meaning |\n|---|---|\n{''.join(rows)}<!-- /fields -->"
    return re.sub(
        r"(?s)<!-- fields -->.*<!-- /fields -->", lambda _: table, PAGE.read_text("utf-8")
    )


def test_the_page_describes_every_status_field():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
