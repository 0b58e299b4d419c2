"""Code that exists only beside the config: how it travels, and when it may run."""

import hashlib
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import qfleet
from qfleet.cli.check import check as check_command
from qfleet.results.policies import stored_policy
from qfleet.results.reporting.records import read_records
from qfleet.results.reporting.variants import differences, group
from qfleet.runs.folder import RunFolder
from qfleet.user_code import bundle, import_path
from qfleet.user_code.lineage import Lineage
from qfleet_core.config_sections import EnvConfig, NetworkConfig
from qfleet_core.saved_policy import Provenance
from quizzes import train

PROJECT = {
    "config.yaml": """
env: {id: "shop:make", kwargs: {limit: 2}, wrappers: ["kit.bonus:Bonus"], scores: wrapped}
network: {kind: "brain:Brain"}
actors: {envs_per_actor: 2, chunk_steps: 2}
replay: {warmup_transitions: 8, samples_per_insert: 1}
learner: {batch_size: 4, threads: 1}
eval: {episodes: 2, env_kwargs: {limit: 3}}
metrics.port: null
stop.env_steps: 40
""",
    "shop.py": """
import os
from pathlib import Path
import gymnasium as gym
from worlds import Constant

Path(os.environ["SHOP_WITNESS"]).touch()

def make(limit):
    import prices
    return Constant(limit, prices.FACTOR * float(Path(__file__).with_name("pay.txt").read_text()))

gym.register("Shop-v0", make)
""",
    "prices.py": "FACTOR = 2",
    "pay.txt": "5",
    "notes.txt": "nobody names this file",
    "brain.py": "import torch\nclass Brain(torch.nn.Linear):\n"
    "    def __init__(self, shape, actions): super().__init__(shape[0], actions)",
    "kit/__init__.py": "",
    "kit/bonus.py": "import gymnasium\nclass Bonus(gymnasium.RewardWrapper):\n"
    "    def reward(self, reward): return reward + 1",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Each step pays 2 × 5 + 1. Training episodes have two steps, and evaluation's three."""
    for name, text in PROJECT.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.setenv("SHOP_WITNESS", str(tmp_path / "imported"))
    yield tmp_path / "project"
    import_path.allow_imports_from()


def train_project(project, *overrides, out="run", serial=True):
    return qfleet.train(project / "config.yaml", overrides, out=out, serial=serial, progress=False)


def become_a_stranger(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-home").resolve()))
    import_path.allow_imports_from()
    Path("imported").unlink(missing_ok=True)


def rewrite(run, **changes):
    saved = stored_policy(run, "best")[0]
    RunFolder(run).write_policy("best", replace(saved, info=saved.info.model_copy(update=changes)))


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_ray_workers_run_the_edited_code_without_seeing_the_project(project, monkeypatch):
    from qfleet.fleets.launch import Launcher

    assert train_project(project).train_score == 22
    (project / "prices.py").write_text("FACTOR = 20")
    launch = Launcher.fleet

    def launch_without_the_project(*arguments):
        shutil.rmtree(project)
        return launch(*arguments)

    monkeypatch.setattr(Launcher, "fleet", launch_without_the_project)
    status = train_project(project, "stop.env_steps=2000", serial=False)
    assert status.restored_updates
    assert (status.train_score, status.eval_score) == (202, 303)


def test_the_author_uses_a_run_after_the_project_has_gone(project):
    train_project(project)
    (project / "pay.txt").write_text("0")
    train_project(project, "env.id=shop:Shop-v0", out="other")
    shutil.rmtree(project)
    stored = stored_policy("run", "best")[0].info.code.files
    assert stored.keys() == PROJECT.keys() - {"config.yaml", "notes.txt"}
    assert qfleet.read_status("run").last_eval_capped == qfleet.evaluate("run").capped == 2
    assert [qfleet.evaluate(run).mean for run in ("run", "other", "run")] == [33, 3, 33]
    resumed = qfleet.train("run/config.yaml", ["stop.env_steps=60"], out="run", serial=True)
    assert (resumed.env_steps, resumed.eval_score) == (60, 33)


@pytest.mark.slow
def test_stored_code_runs_for_a_stranger_only_with_trust(project, monkeypatch, command):
    train_project(project)
    become_a_stranger(monkeypatch)
    for use in (qfleet.evaluate, qfleet.make_env, qfleet.load_policy):
        with pytest.raises(qfleet.BadInputError, match="--trust"):
            use("run")
    with pytest.raises(qfleet.BadInputError, match="If you trust it"):
        qfleet.train("run/config.yaml", out="run", serial=True)
    assert command("code", "run", "--out", "copy").returncode == 0
    assert Path("copy/shop.py").read_text() == PROJECT["shop.py"]
    assert not Path("imported").exists()
    assert qfleet.evaluate("run", trust=True).mean == 33
    assert Path("imported").exists()


def test_a_policy_alone_needs_no_trust_in_its_environment(project, monkeypatch):
    train_project(project, "network.kind=mlp")
    become_a_stranger(monkeypatch)
    assert qfleet.load_policy("run").act([1.0]) in (0, 1)
    assert not Path("imported").exists()


@pytest.mark.parametrize("part", ["files", "env"])
def test_the_authors_signature_does_not_cover_an_altered_run(project, part):
    train_project(project)
    info = stored_policy("run", "best")[0].info
    files = info.code.files | {"prices.py": b"FACTOR = 3"}
    altered = {
        "files": {"code": Provenance(files=files, signature=info.code.signature)},
        "env": {"env": info.env.with_kwargs({"limit": 9})},
    }
    rewrite("run", **altered[part])
    with pytest.raises(qfleet.BadInputError, match="--trust"):
        qfleet.evaluate("run")


def test_installed_environments_and_wrappers_need_no_trust(monkeypatch):
    train({"stop.env_steps": 1, "env.wrappers": ["gymnasium.wrappers.OrderEnforcing"]}, form="list")
    scores = qfleet.evaluate("run").scores
    become_a_stranger(monkeypatch)
    assert qfleet.evaluate("run").scores == scores


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "os:system", "kwargs": {"command": "touch imported"}}, "is not an environment"),
        ({"id": "quizzes:train"}, "not a subclass of gymnasium.Env"),
        ({"id": "pytest.__main__:Env-v0"}, "is not an environment"),
        ({"id": "planted:Env-v0"}, "neither installed nor"),
        ({"id": "run.planted:Env-v0"}, "neither installed nor"),
        ({"id": "quizzes:Quiz", "wrappers": ["quizzes:Quiz"]}, "subclass of gymnasium.Wrapper"),
        ({"id": "quizzes:Quiz", "kwargs": {"form": ["planted:Env-v0"]}}, "a file or code"),
        ({"id": "quizzes:Quiz", "kwargs": {"log_dir": "here"}}, "a file or code"),
        ({"id": "quizzes:Quiz", "kwargs": {"form": "~/.profile"}}, "a file or code"),
        ({"id": "quizzes:Quiz", "kwargs": {"form": "../../my-notes"}}, "a file or code"),
        (None, "not a subclass of torch.nn.Module"),
    ],
)
def test_a_strangers_run_calls_only_environments_wrappers_and_networks(
    env, message, tmp_path, monkeypatch
):
    train({"stop.env_steps": 1, "eval.episodes": 1})
    change = {"env": EnvConfig(**env)} if env else {"network": NetworkConfig(kind="torch:load")}
    rewrite("run", **change)
    Path("run/planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.chdir("run")
    with pytest.raises(qfleet.BadInputError, match=f"{message}.*--trust"):
        qfleet.evaluate(".")
    import_path.allow_imports_from()
    assert not list(tmp_path.rglob("imported"))


def test_stored_files_cannot_leave_their_folder(tmp_path):
    with pytest.raises(qfleet.BadInputError, match="outside its folder"):
        import_path.unpack({"fine.py": b"", "../escaped.py": b""}, tmp_path / "code")
    assert not list(tmp_path.iterdir())


def test_too_much_local_code_is_refused(project):
    (project / "kit" / "assets.bin").write_bytes(bytes(bundle.MAX_BYTES))
    with pytest.raises(qfleet.BadInputError, match=r"limit of 10 MB.*assets\.bin"):
        train_project(project)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=shop:mkae", "nor a class or function in shop. Did you mean make"),
        ("env.id=shop.py:make", "with no folder and no .py"),
        ("env.wrappers=[kit.bonus:Bonsu]", "Did you mean Bonus"),
        ("env.wrappers=[{class: kit.bonus:Bonus}]", "each entry module:name or"),
        ("eval.env_kwargs.speed=1", "eval.env_kwargs=.* cannot be used"),
        ("network.dueling=true", "would have no effect"),
    ],
)
def test_a_mistake_in_naming_code_is_explained(project, override, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        train_project(project, override)


def test_nothing_is_imported_from_a_run_that_is_the_current_folder(project, monkeypatch):
    train_project(project)
    Path("run/dill.py").touch()  # a module that torch tries to import
    monkeypatch.chdir("run")
    for use in (
        lambda: qfleet.train("cartpole", out="../new", from_run=".", serial=True),
        lambda: qfleet.check("config.yaml"),
        lambda: qfleet.solve("FrozenLake-v1"),
        lambda: qfleet.evaluate("."),  # signed, but that file is not
    ):
        with pytest.raises(qfleet.BadInputError, match=r"current folder is a run.*dill\.py"):
            use()
    assert qfleet.evaluate(".", trust=True).mean == 33


def test_a_run_without_its_status_is_still_a_strangers(project, monkeypatch):
    train_project(project)
    become_a_stranger(monkeypatch)
    Path("run/status.json").unlink()
    with pytest.raises(qfleet.BadInputError, match="If you trust it"):
        qfleet.check("run/config.yaml")


def test_an_edit_beside_a_script_is_what_trains_next(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    try:
        train_project(project)
        (project / "prices.py").write_text("FACTOR = 20")
        assert train_project(project, out="other").eval_score == 303
    finally:
        import_path._forget({"shop", "prices", "brain", "kit"})


@pytest.mark.parametrize("serial", [True, False])
def test_weights_that_no_longer_fit_an_edited_network_are_refused_before_launch(
    project, serial, monkeypatch
):
    train_project(project)
    monkeypatch.setattr("qfleet.fleets.launch.Launcher.fleet", lambda *_: pytest.fail("launched"))
    (project / "brain.py").write_text(
        PROJECT["brain.py"].replace("], actions", "], actions, False")
    )
    with pytest.raises(qfleet.BadInputError, match=r"own\.bias was \(2,\), and is now absent"):
        train_project(project, "stop.env_steps=60", serial=serial)
    with pytest.raises(qfleet.BadInputError, match=r"own\.bias was \(2,\), and is now absent"):
        qfleet.train(project / "config.yaml", out="other", from_run="run", serial=serial)
    assert qfleet.read_status("run").state == "finished"
    assert not Path("other").exists()


@pytest.mark.slow
def test_a_resume_names_and_records_each_edit_of_the_code(project):
    def resume(steps):
        notices = train_project(project, f"stop.env_steps={steps}").notices
        return [each.partition("last trained: ")[2] for each in notices if "has changed" in each]

    assert resume(40) == resume(48) == []
    (project / "prices.py").write_text("FACTOR = 20")
    (project / "notes.txt").write_text("still no part of the code")
    assert (resume(56), resume(64)) == (["prices.py."], [])
    first, second = Lineage.read(RunFolder("run")).code
    assert (first.from_env_steps, second.from_env_steps) == (0, 48)
    assert second.files["prices.py"] == hashlib.sha256(b"FACTOR = 20").hexdigest()

    Path("run/lineage.json").unlink()  # as an earlier release would have left it
    (project / "pay.txt").write_text("6")
    assert resume(72) == ["pay.txt."]
    assert Lineage.read(RunFolder("run")).facts()["parent"] == "origin not recorded"


def test_a_report_keeps_two_versions_of_an_environment_apart(project):
    for seed in range(3):
        (project / "pay.txt").write_text(str(5 + seed // 2))
        train_project(project, f"seed={seed}", out=f"runs/seed-{seed}")
    old, new = group(read_records(["runs"]))
    assert (len(old.records), len(new.records)) == (2, 1)
    assert re.fullmatch(r"runs · code \w{7}", old.name)
    assert differences([old, new]).keys() == {"code"}


def test_what_the_users_code_prints_stays_out_of_json(project, capsys):
    (project / "prices.py").write_text("FACTOR = 2; print('prices loaded')")
    check_command(str(project / "config.yaml"), seconds=0.01, as_json=True)
    assert json.loads(capsys.readouterr().out)["env_id"] == "shop:make"


def test_a_run_does_not_resume_on_other_spaces(project):
    train_project(project)
    edit = "\nmade = make\ndef make(limit):\n    env = made(limit)\n"
    edit += "    env.action_space = gym.spaces.Discrete(2, start=1)\n    return env\n"
    (project / "shop.py").write_text(PROJECT["shop.py"] + edit)
    with pytest.raises(qfleet.BadInputError, match="spaces of shop:make have changed"):
        train_project(project, "stop.env_steps=60")
    assert qfleet.read_status("run").state == "finished"
