"""qfleet as users install it, run from a folder of their own."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*line, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, line)), capture_output=True, text=True, env=env, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, source):
    """A new environment that borrows this one's libraries, but not its editable qfleet."""
    venv.create(folder)
    python = folder / "bin/python"
    (site,) = folder.glob("lib/*/site-packages")
    libraries = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (site / "borrowed.pth").write_text("\n".join(libraries))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, source)
    assert run(python, "-c", "import qfleet; print(qfleet.__file__)").startswith(str(site))
    return folder / "bin"


def beside_the_users_own_modules():
    for name in ("learner", "replay", "actors", "core"):
        Path(f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py was imported')")


def test_from_git_it_trains_a_preset_beside_the_users_own_learner_and_replay(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    qfleet = install(tmp_path_factory.mktemp("git") / "venv", f"git+{ROOT.as_uri()}") / "qfleet"
    beside_the_users_own_modules()
    run(qfleet, "train", "cartpole", "stop.env_steps=600", "--serial")
    (folder,) = Path("runs").iterdir()
    assert json.loads(run(qfleet, "status", folder, "--json"))["updates"] > 0


def test_serial_training_imports_neither_ray_nor_redis():
    script = (
        "import sys, qfleet; sys.modules.update(ray=None, redis=None);"
        "print(qfleet.train('cartpole', ['stop.env_steps=600'], serial=True).env_steps)"
    )
    assert run(sys.executable, "-c", script) == "600\n"


def test_from_the_wheel_the_three_examples_work_beside_the_users_own_modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    from_wheel = install(folder / "venv", *folder.glob("*.whl"))
    beside_the_users_own_modules()
    shutil.copytree(ROOT / "examples", "examples")
    qfleet = from_wheel / "qfleet"
    run(
        qfleet, "train", "examples/own_environment/config.yaml", "learner.threads=1", "--out", "env"
    )
    run(qfleet, "train", "examples/own_network/config.yaml", "--serial", "--out", "net")
    run(qfleet, "export", "net", "--out", "net.onnx")
    served = run(from_wheel / "python", "examples/export_and_serve/serve.py", "net.onnx")
    shutil.rmtree("examples")
    assert float(served.split()[-1]) >= 100  # random play lasts about 22 steps
    assert json.loads(run(qfleet, "status", "env", "--json"))["reason"].startswith(
        "reached stop.score"
    )
    assert json.loads(run(qfleet, "eval", "net", "--json"))["mean"] >= 100
