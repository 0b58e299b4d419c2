import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import qfleet

SHORT = {"learner.threads": 1, "eval.episodes": 2, "eval.every_env_steps": 300, "stop.score": None}


def test_every_exported_name_exists():
    assert [name for name in qfleet.__all__ if getattr(qfleet, name).__name__ != name] == []


def test_off_the_main_thread_a_callback_sees_progress_and_stops_the_run(capfd):
    seen = []

    def watch(status):
        seen.append(status)
        return status.evaluations >= 3

    with ThreadPoolExecutor(1) as pool:
        options = {"out": "run", "serial": True, "callback": watch, "progress": False}
        final = pool.submit(qfleet.train, "cartpole", SHORT, **options).result()
    assert (final.state, final.reason) == ("stopped", "asked to by the callback")
    assert {status.evaluations for status in seen} >= {1, 2, 3}
    steps = [status.env_steps for status in seen]
    assert steps == sorted(steps)
    assert 900 <= final.env_steps < 1500
    assert qfleet.read_status("run").env_steps == final.env_steps
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_notebook_trains_on_ray_shows_progress_and_evaluates(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    cells = [
        f"import qfleet\nstatus = qfleet.train('cartpole', {SHORT | {'actors.count': 1}}, "
        "out='run', callback=lambda status: status.evaluations >= 2)",
        "print(status.state, len(qfleet.evaluate('run', episodes=3).scores))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=240).execute()
    training, evaluation = (cell.outputs for cell in notebook.cells)
    shown = "".join(out.get("text") or out["data"]["text/plain"] for out in training)
    assert "CartPole-v1" in shown
    assert "steps" in shown
    assert "Warning" not in shown
    assert "".join(out["text"] for out in evaluation) == "stopped 3\n"


@pytest.mark.slow
def test_mypy_sees_the_types_of_the_api():
    Path("use.py").write_text(
        "import qfleet\n"
        "status = qfleet.train('cartpole', callback=lambda s: s.env_steps > 5)\n"
        "reveal_type(status.eval_score)\n"
        "reveal_type(qfleet.evaluate('run').interval)\n"
        "qfleet.play('run', policy='worst')\n"
        "qfleet.train('cartpole', callback=lambda s: s.env_steps + 's')\n"
    )
    # Reading torch's and Ray's own annotations would take a minute.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-qfleet.*,qfleet_core.*]\nfollow_imports = silent\n"
    )
    root = Path(qfleet.__file__).parents[2]
    sources = os.pathsep.join(str(root / top) for top in ("service", "core"))
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "use.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"MYPYPATH": sources},
    ).stdout
    lines = dict(
        line.split(":", 2)[1:] for line in output.replace("builtins.", "").splitlines()[:-1]
    )
    assert sorted(lines) == ["3", "4", "5", "6"], output
    assert '"float | None"' in lines["3"]
    assert '"tuple[float, float] | None"' in lines["4"]
    assert 'Argument "policy"' in lines["5"]
    assert "error" in lines["6"]
