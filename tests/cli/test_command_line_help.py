import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from servers import program


def test_help_lists_commands_in_working_order_and_imports_nothing_heavy(command):
    done = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "torch", "ray", "gymnasium", "fsspec", "scipy"}
    plain = re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)
    listed = re.findall(r"^│ ([a-z]+)  ", plain, re.MULTILINE)
    expected = ["train", "presets", "status", "stop", "eval", "report", "play", "solve"]
    assert [name for name in listed if name in expected] == expected
    assert "─ Use the result ─" in plain
    assert "─ More ─" not in plain, "give the new command a place in qfleet.cli._PANELS"


def test_the_version_is_the_packages(command):
    assert command("--version").stdout == f"qfleet {version('qfleet')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rep", ["report"]),
        ("train cartp", ["cartpole"]),
        ("train cartpole seed=1 learner.gam", ["learner.gamma="]),
        ("train ./my", []),
    ],
)
def test_bash_completes(typed, offered):
    Path("qfleet").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m qfleet "$@"\n')
    Path("qfleet").chmod(0o755)
    script = f"""
        PATH="$PWD:$PATH"
        eval "$(_QFLEET_COMPLETE=source_bash qfleet)"
        COMP_WORDS=(qfleet {typed}) COMP_CWORD={len(typed.split())}
        _qfleet_completion qfleet
        echo "${{COMPREPLY[@]}}"
    """
    output = subprocess.check_output([program("bash"), "-c", script], text=True)
    assert output.split() == offered
