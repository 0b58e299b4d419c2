import errno
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet.fleets import serial
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.folder import RunFolder
from qfleet.runs.storage import Storage
from qfleet_core import archive

SETTINGS = {
    "stop.score": None,
    "actors.envs_per_actor": 4,
    "replay.capacity": 900,
    "replay.warmup_transitions": 200,
    "replay.samples_per_insert": 4,
    "replay.prioritised": True,
    "replay.shards": 2,
    "learner.batch_size": 32,
    "network.hidden": [16],
    "network.noisy": True,
    "eval.episodes": 2,
    "eval.every_env_steps": 300,
}


def train(steps, run="run", changes=None, **options):
    overrides = SETTINGS | {"stop.env_steps": steps} | (changes or {})
    return qfleet.train("cartpole", overrides, out=run, serial=True, progress=False, **options)


def everything(fleet):
    """The roles' state, read from the live objects and not through the checkpoint code."""
    step, state = fleet.learner.step, {}
    for name in ("online_flat", "target_flat"):
        state[name] = getattr(step, name).numpy().tobytes()
    for name in ("mean", "variance", "steps"):
        state[name] = getattr(step.optimiser, name).numpy().tobytes()
    state["noise"], state["updates"] = step.generator.get_state().numpy().tobytes(), step.updates
    state["env_steps"], state["sampler"] = fleet.gate.env_steps, fleet.gate._rng.bit_generator.state
    for index, shard in enumerate(fleet.shards):
        store = shard.store
        transitions = store.get(np.array(store.keys, int)).tobytes()
        state[index] = (
            store.keys,
            transitions,
            store.chunks.copy(),
            store.chunk_bytes,
            shard.stale_priorities,
        )
        state[index, "tree"] = shard.priorities.tree._nodes.tobytes()
    return state


@pytest.fixture
def lives(monkeypatch):
    """The state at the start and at the end of each trainer, and its first packet's frames."""
    found = []

    class Watched(serial.SerialFleet):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            seen = self.actors[0]._rollout.frames.tobytes()
            found.append({"start": everything(self), "first_observations": seen})

        def close(self):
            found[-1]["end"] = everything(self)
            super().close()

    monkeypatch.setattr(serial, "SerialFleet", Watched)
    return found


def manifests(run="run"):
    return sorted(Path(run, "checkpoints").glob("*.manifest.*"))


def described(path):
    return archive.unpack(path.read_bytes(), str(path))[0]


def digest(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_restored_state_equals_saved_state_over_five_resumes(place, lives, request):
    run = "run" if place == "disk" else f"{request.getfixturevalue('bucket')}/five"
    statuses = [
        train(450 * life, run, {"actors.count": 3 if life == 4 else 1}) for life in range(1, 7)
    ]
    for before, after in pairwise(lives):
        assert after["start"] == before["end"] != after["end"]
    for before, after in pairwise(statuses):
        assert after.restored_updates == before.updates
        assert after.updates == before.updates + 450 * 4 // 32
        assert after.episodes > before.episodes
        assert after.train_seconds > before.train_seconds
        assert after.eval_score >= before.eval_score
        assert after.exploration < before.exploration
    assert len({life["first_observations"] for life in lives}) == 6
    steps = [row["env_steps"] for row in RunFolder(run).history()]
    assert (steps, steps[-1]) == (sorted(steps), 2700)
    assert qfleet.load_policy(run).info.score == statuses[-1].eval_score


@pytest.mark.slow
def test_each_chunk_is_written_once_and_dead_ones_are_collected(monkeypatch):
    written, write = [], Storage.write

    def record(self, name, data, **options):
        if name.startswith("replay/") and "shard0" in name:
            written.append(range(*archive.unpack(data, name)[0]["keys"]))
        write(self, name, data, **options)

    monkeypatch.setattr(Storage, "write", record)
    for life in range(1, 9):
        train(400 * life)
    assert [key for keys in written for key in keys] == list(range(written[-1].stop))
    assert len(manifests()) == 3
    named = {name for m in manifests() for s in described(m)["shards"] for name in s["segments"]}
    assert {f"replay/{path.name}" for path in Path("run/replay").iterdir()} == named
    assert len([name for name in named if "shard0" in name]) <= len(written) // 2


@pytest.mark.parametrize("kind", ["manifest", "model", "state", "segment"])
@pytest.mark.parametrize(
    "harm",
    ["flip", *(pytest.param(harm, marks=pytest.mark.slow) for harm in ("truncate", "delete"))],
)
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one_and_says_so(kind, harm):
    first = train(400)
    train(800)
    for path in manifests()[1:]:
        manifest = described(path)
        shard = manifest["shards"][1]
        names = {"manifest": manifest["name"], "model": manifest["model"], "state": shard["state"]}
        victim = Path("run", names.get(kind) or list(shard["segments"])[-1])
        if harm == "delete":
            victim.unlink(missing_ok=True)
        else:
            data = victim.read_bytes()
            victim.write_bytes(
                data[:-9] if harm == "truncate" else data[:-40] + b"\x7f" + data[-39:]
            )
    status = train(1000)
    assert (status.restored_updates, status.env_steps) == (first.updates, 1000)
    unpublished = (kind, harm) == ("manifest", "delete")
    assert unpublished or any("Skipping" in notice for notice in status.notices)


def test_a_lost_replay_is_refilled_before_any_update():
    first = train(600)
    shutil.rmtree("run/replay")
    status = train(600 + 200 + 8)
    assert status.updates == first.updates + 1
    assert any("refilled" in notice for notice in status.notices)


def test_a_run_with_no_good_checkpoint_is_refused_and_not_restarted():
    train(400)
    for path in Path("run/checkpoints").glob("*.model.*"):
        path.write_bytes(b"")
    with pytest.raises(qfleet.BadInputError, match="Every checkpoint"):
        train(800)
    assert len(manifests()) == 2


def test_a_full_disk_fails_the_run_and_keeps_the_last_checkpoint(monkeypatch):
    first, write = train(400), Storage.write

    def full(self, name, data, **options):
        if len(data) > 4000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, data, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "write", full)
        with pytest.raises(qfleet.TrainingError, match="No space left"):
            train(800)
    assert qfleet.read_status("run").state == "failed"
    assert train(900).restored_updates == first.updates


def test_divergence_leaves_the_last_checkpoint_clean():
    first = train(400)
    with pytest.raises(qfleet.TrainingError, match="diverged"):
        train(2000, changes={"learner.learning_rate": 1e30, "checkpoint.every_seconds": 1e-3})
    checkpoints = Checkpoints(RunFolder("run"), 99, 3, print)
    tensors = checkpoints.model(checkpoints.open()).learner.tensors
    assert all(np.abs(tensor).max() < 1e6 for tensor in tensors.values())
    assert train(800).restored_updates == first.updates


def test_a_finished_run_is_not_trained_again_or_touched():
    first, before = train(400), digest("run")
    again = train(400)
    assert (again.state, again.updates, digest("run")) == ("finished", first.updates, before)


@pytest.mark.parametrize(
    ("key", "value"),
    [("network.hidden", [8]), ("learner.gamma", 0.5), ("env.id", "Acrobot-v1"), ("seed", 1)],
)
def test_a_change_that_does_not_fit_the_checkpoint_is_refused_by_name(key, value):
    train(400)
    before = digest("run")
    with pytest.raises(qfleet.BadInputError, match=key):
        train(800, changes={key: value})
    assert digest("run") == before


@pytest.mark.parametrize("out", ["notes", "notes/config.yaml"])
def test_a_place_that_holds_something_else_is_refused(out):
    Path("notes").mkdir()
    Path("notes/config.yaml").write_text("mine")
    with pytest.raises(qfleet.BadInputError, match="holds something else"):
        train(400, out)
    assert digest("notes") == {Path("notes/config.yaml"): b"mine"}


def test_from_starts_a_new_run_with_another_runs_weights():
    train(600, "donor")
    donor = RunFolder("donor").policy("best").weights.tensors()
    status = train(100, "new", {"seed": 5}, from_run="donor")
    assert (status.updates, status.env_steps, status.restored_updates) == (0, 100, None)
    checkpoints = Checkpoints(RunFolder("new"), 99, 3, print)
    tensors = checkpoints.model(checkpoints.open()).learner.tensors
    for name, tensor in donor.items():
        np.testing.assert_array_equal(tensors[f"online.{name}"], tensor)
        np.testing.assert_array_equal(tensors[f"target.{name}"], tensor)
    with pytest.raises(qfleet.BadInputError, match=r"network\.hidden"):
        train(100, "other", {"network.hidden": [8]}, from_run="donor")


def test_the_model_is_saved_even_if_the_replay_cannot_be(monkeypatch):
    first, write = train(400), Storage.write

    def failing(self, name, data, **options):
        if name.startswith("replay/"):
            raise OSError(errno.EIO, "Input/output error")
        write(self, name, data, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "write", failing)
        with pytest.raises(qfleet.TrainingError, match="Input/output"):
            train(800)
    assert train(900).restored_updates == first.updates + 400 * 4 // 32


def test_a_shorter_gap_between_evaluations_counts_at_once_on_resume():
    first = train(400, changes={"eval.every_env_steps": 10**6})
    assert train(1400).evaluations >= first.evaluations + 4
