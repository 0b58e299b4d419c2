"""A run knows its parent and its code, and a report pools only repeats of one experiment."""

import shutil
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet.results.reporting.records import read_records
from qfleet.results.reporting.variants import group
from qfleet.runs.folder import RunFolder
from qfleet.user_code.lineage import Code, Lineage

SHORT = {"learner.threads": 1, "stop.env_steps": 16, "eval.episodes": 1, "metrics.port": None}


def train(out, changes=None, **options):
    overrides = SHORT | (changes or {})
    return qfleet.train("cartpole", overrides, out=out, serial=True, progress=False, **options)


def lineage(run):
    return Lineage.read(RunFolder(run))


@pytest.mark.slow
def test_fresh_runs_the_children_of_each_parent_and_unrecorded_runs_stand_apart():
    train("ann", {"seed": 10})
    train("bob", {"seed": 11})
    shutil.copytree("ann", "ann-moved")
    for seed, parent in enumerate([None, None, "ann", "ann-moved", "bob", "bob", None, None]):
        train(f"runs/seed-{seed}", {"seed": seed}, from_run=parent)
    for seed in (6, 7):
        Path(f"runs/seed-{seed}/lineage.json").unlink()
    ann, bob = (lineage(f"runs/seed-{seed}").parent for seed in (2, 4))
    assert (ann.run, ann.policy, ann.updates) == (str(Path("ann").resolve()), "best", 0)
    found = {v.name: [r.settings["seed"] for r in v.records] for v in group(read_records(["runs"]))}
    assert found == {
        "runs · fresh": [0, 1],
        f"runs · from ann {ann.digest[:7]}": [2, 3],
        f"runs · from bob {bob.digest[:7]}": [4, 5],
        "runs · origin not recorded": [6, 7],
    }


def test_the_command_that_began_from_a_parent_resumes_without_it():
    train("ann")
    train("run", from_run="ann")
    before = lineage("run")
    shutil.rmtree("ann")
    status = train("run", {"stop.env_steps": 32}, from_run="ann")
    assert (status.env_steps, lineage("run")) == (32, before)
    assert not any("--from" in notice for notice in status.notices)
    status = train("run", {"stop.env_steps": 48}, from_run="bob")
    assert any("bob is not used" in notice for notice in status.notices)


def test_a_run_that_lost_its_checkpoints_begins_from_its_parent_again():
    train("ann", {"seed": 5})
    train("run")
    shutil.rmtree("run/checkpoints")
    train("run", {"stop.env_steps": 32}, from_run="ann")
    ours, theirs = (RunFolder(run).policy("latest").weights.tensors() for run in ("run", "ann"))
    np.testing.assert_equal(ours, theirs)
    assert lineage("run").parent.run.endswith("ann")


def test_an_upgrade_of_the_environments_package_is_printed_and_sets_a_run_apart(monkeypatch):
    train("runs/a")
    train("runs/b", {"seed": 1})
    version, old = metadata.version, metadata.version("gymnasium")
    assert lineage("runs/a").code[0].versions == {"qfleet": version("qfleet"), "gymnasium": old}
    train("runs/a", {"stop.env_steps": 32})
    monkeypatch.setattr(metadata, "version", lambda n: "9.9" if n == "gymnasium" else version(n))
    notices = train("runs/b", {"stop.env_steps": 32}).notices
    assert any(f"gymnasium changes from {old} to 9.9" in notice for notice in notices)
    assert [variant.name for variant in group(read_records(["runs"]))] == [
        f"a · gymnasium {old}",
        f"b · gymnasium {old}, then 9.9 from step 16",
    ]


def test_an_edit_that_no_checkpoint_saw_is_forgotten():
    first, edited, said = Code(files={"a.py": "1"}), Code(files={"a.py": "2"}), []
    begun = Lineage(code=(first,))
    killed = begun.resumed(edited, 100, said.append)
    assert killed != begun == killed.resumed(first, 100, said.append)
    assert len(said) == 1


@pytest.mark.slow
@pytest.mark.parametrize("module", ["elsewhere", "__main__"])
def test_code_that_a_run_does_not_store_has_a_digest_too(module, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    digests = []
    for number, pay in enumerate((1, 1, 20)):
        source = f"from worlds import Constant\ndef make(): return Constant(2, {pay})\n"
        path = tmp_path / "lib" / ("elsewhere.py" if module == "elsewhere" else f"cell{number}.py")
        path.write_text(source)
        if module == "__main__":
            cell = {"__name__": module}
            exec(compile(f"{source}seed = {number}", str(path), "exec"), cell)
            monkeypatch.setattr(sys.modules[module], "make", cell["make"], raising=False)
        train(f"run-{number}", {"env.id": f"{module}:make"})
        sys.modules.pop("elsewhere", None)
        digests.append(lineage(f"run-{number}").facts()["code"])
    assert digests[0] == digests[1] != digests[2]


def test_a_moved_run_names_its_new_folder():
    train("old")
    new = Path("old").rename("new").resolve()
    assert qfleet.read_status("new").run == train("new").run == str(new)
