"""docs/configuration.md says what config.py does. Run this file to rewrite the page's tables."""

import json
import re
import shlex
from pathlib import Path

from qfleet.settings.sources import load_config
from qfleet_core.config import Config
from qfleet_core.config_values import Schedule, Section

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
HEADING = "## Every key\n"


def shown(field):
    if field.is_required():
        return "required"
    value = field.default.model_dump() if isinstance(field.default, Schedule) else field.default
    return "`" + json.dumps(value).replace('"', "") + "`"


def row(key, field):
    assert field.description, f"{key} needs a docstring"
    meaning = " ".join(field.description.split()).replace("|", r"\|")
    choices = getattr(field.annotation, "__args__", ())
    if choices and all(isinstance(choice, str) for choice in choices):
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    if isinstance(field.default, Schedule):
        meaning += " Takes a schedule."
    return f"| `{key}` | {shown(field)} | {meaning} |\n"


def tables():
    rows = {"Top level": []}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys = field.annotation.model_fields.items()
            rows[name] = [row(f"{name}.{key}", inner) for key, inner in keys]
        else:
            rows["Top level"].append(row(name, field))
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    return "".join(f"\n### {name}\n\n{header}{''.join(lines)}" for name, lines in rows.items())


def current_page():
    return PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING + tables()


def test_the_page_lists_every_key_with_its_default_and_meaning():
    assert PAGE.read_text("utf-8") == current_page(), f"Run: python {__file__}"


def test_the_pages_examples_are_accepted():
    text = PAGE.read_text("utf-8")
    Path("my.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"^qfleet train (.*)", text, re.MULTILINE)
    assert len(commands) >= 4
    for line in commands:
        source, *overrides = shlex.split(line, comments=True)
        assert load_config(source, overrides).env.id


def test_the_algorithms_page_names_only_real_keys():
    text = PAGE.with_name("algorithms.md").read_text("utf-8")
    named = set(re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.\w+)", text))
    assert len(named) > 20
    assert named <= set(re.findall(r"^\| `(\S+)`", tables(), re.MULTILINE))


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
