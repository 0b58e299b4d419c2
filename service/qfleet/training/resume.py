"""Whether a folder, a config and other runs' weights may be put together."""

from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from qfleet.capacity.plan import Plan
from qfleet.runs import table_settings
from qfleet.runs.folder import RunFolder, Which
from qfleet.runs.status import Status
from qfleet.settings.sources import Request, preset_under, resolve
from qfleet.user_code.lineage import Lineage, Parent
from qfleet_core.archive import DamagedFileError
from qfleet_core.config import Config
from qfleet_core.config_sections import StopConfig
from qfleet_core.config_text import Tree, leaves, merge
from qfleet_core.config_values import Schedule
from qfleet_core.errors import BadInputError, some_of
from qfleet_core.saved_policy import SavedPolicy, TableInfo
from qfleet_core.spec import Array

Changes = dict[str, tuple[object, object]]
"""The old and new value of each dotted key that differs."""

# What the stored networks, transitions, priorities, counters or best score depend on.
_FIXED = (
    "seed",
    "env.",
    "network.",
    "actors.envs_per_actor",
    "actors.chunk_steps",
    "replay.enabled",
    "replay.capacity",
    "replay.shards",
    "replay.prioritised",
    "replay.priority_exponent",
    "learner.gamma",
    "learner.n_step",
    "learner.batch_size",
    "learner.optimiser",
    "eval.env_kwargs",
    "eval.epsilon",
    "eval.max_episode_steps",
    "eval.max_idle_steps",
)
_PICTURE_SIZE = ("img_height", "img_width")


class Lender(NamedTuple):
    """The policy that `--from` names."""

    parent: Parent
    policy: SavedPolicy


def holds_work(folder: RunFolder, table: bool) -> bool:
    """Whether there is any to resume. Refuses a folder that is no run, or the other kind of run."""
    if not folder.storage.names("leases"):
        folder.require_empty("leases")  # which a full disk may have left empty
    if folder.exists("config.yaml" if table else table_settings.FILE):
        held, command = ("network", "train") if table else ("table", "solve")
        raise BadInputError(
            f"{folder} holds a {held}, which only `qfleet {command}` resumes. Choose another --out."
        )
    return bool(folder.storage.names("checkpoints") or folder.storage.names("policies"))


def last_status(folder: RunFolder) -> Status | None:
    """None if it is missing or damaged, since the checkpoints do not depend on it."""
    with suppress(BadInputError):
        return folder.status()
    return None


def settings_for(
    folder: RunFolder,
    request: Request,
    saved: Config | None,
    began_from: str | None,
    lender: Lender | None,
) -> Config:
    """What the user names, over the run's own settings, a lender's network, or the preset."""
    if saved:
        settings = resumed_config(request, saved, began_from)
        found = changes(saved, settings).items()
        fixed = {k: v for k, v in found if k.startswith(_FIXED) and k != "env.own_process"}
        refuse_changes(folder, fixed, "; --from starts a new run from this one's weights")
        return settings
    if lender:
        return borrowing_config(request, lender.policy)
    return resolve(request, preset_under(request))


def resumed_config(request: Request, saved: Config, began_from: str | None) -> Config:
    """What the user names, and otherwise the run's own settings, whatever the defaults are by now.

    To name another preset than the run began from is to name all that it holds.
    """
    if began_from and request.preset not in (None, began_from):
        return resolve(request, preset_under(request))
    preset = {} if request.preset == "auto" else preset_under(request)
    own: Tree = {"seed": saved.seed}
    inert = saved.inert_keys()  # these were never stored, and an override may now wake them
    for name, section in saved:
        for key, value in () if name == "seed" else section:
            if f"{name}.{key}" not in inert:
                plain = dict(value) if isinstance(value, Schedule) else value
                own = merge(own, {name: {key: plain}})
            elif key in preset.get(name, {}):
                own = merge(own, {name: {key: preset[name][key]}})
    if not began_from and "id" in preset.get("env", {}):
        own["env"]["id"] = preset["env"]["id"]  # or any preset would resume any such run
    return resolve(request, own)


def overruled(
    folder: RunFolder, request: Request, config: Config, other: RunFolder | None
) -> list[str]:
    """Where the run keeps its own weights over `other`'s, and its settings over the preset's."""
    notices = []
    if other and folder.has_checkpoint():
        parent = Lineage.so_far(folder).parent
        if other.label != (parent and parent.run):
            notices.append(f"--from {other} is not used, because the run has a checkpoint.")
    with suppress(BadInputError):
        afresh = config if request.preset == "auto" else resolve(request, preset_under(request))
        if kept := [f"{key}={own}" for key, (own, _) in changes(config, afresh).items()]:
            notices.append(f"The run keeps its own {some_of(kept)}.")
    return notices


def borrowing_config(request: Request, lender: SavedPolicy) -> Config:
    """For `--from`. What the user does not name about the network is as the weights have it."""
    theirs = lender.info
    network = theirs.network.model_dump(mode="json")
    reading = theirs.env.model_dump(include={"frame_stack", "conventions"})
    base = merge(preset_under(request), {"env": reading})
    kwargs = {k: v for k, v in base["env"].get("kwargs", {}).items() if k not in _PICTURE_SIZE}
    size = {k: v for k, v in theirs.env.kwargs.items() if k in _PICTURE_SIZE}
    base["env"]["kwargs"] = kwargs | size
    return resolve(request, base | {"network": network})


def differences(saved: BaseModel, settings: BaseModel) -> Changes:
    old, new = (dict(leaves(each.model_dump(mode="json"))) for each in (saved, settings))
    return {k: (old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)}


def changes(saved: Config, config: Config) -> Changes:
    """The differences that have an effect."""
    inert = tuple(saved.inert_keys().keys() | config.inert_keys().keys())
    return {k: pair for k, pair in differences(saved, config).items() if not k.startswith(inert)}


def refuse_changes(folder: RunFolder, found: Changes, way_out: str = "") -> None:
    if misfits := [f"{key}={new} (the run has {old})" for key, (old, new) in found.items()]:
        raise BadInputError(
            f"{folder} cannot be resumed with {some_of(misfits)}. Use the run's own values, "
            f"or choose another --out{way_out}."
        )


def require_same_spaces(folder: RunFolder, plan: Plan) -> None:
    """The same settings may name an environment whose code has been edited."""
    with suppress(DamagedFileError):
        if (policy := folder.policy("latest")) and policy.info.spec != plan.spec:
            raise BadInputError(
                f"{folder} cannot be resumed, because the spaces of {plan.config.env.id} have "
                "changed since it was trained. Undo that change, or choose another --out."
            )


def require_same_network(plan: Plan, tensors: dict[str, Array], prefix: str = "") -> None:
    """Or a network whose code has."""
    if not plan.config.network.is_own:  # then the settings and the spaces decide every shape
        return
    import torch

    from qfleet_core.networks import build_network
    from qfleet_core.weights import require_same_shapes

    weights = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
    with torch.random.fork_rng(devices=[]):
        require_same_shapes(build_network(plan.config.network, plan.spec).state_dict(), weights)


def limit_reached(
    stop: StopConfig, env_steps: int, seconds: float, score: float | None, dollars: float | None
) -> str | None:
    if stop.score is not None and score is not None and score >= stop.score:
        return f"reached stop.score={stop.score:g}"
    if stop.env_steps is not None and env_steps >= stop.env_steps:
        return f"reached stop.env_steps={stop.env_steps}"
    if stop.seconds is not None and seconds >= stop.seconds:
        return f"reached stop.seconds={stop.seconds:g}"
    if stop.dollars is not None and dollars is not None and dollars >= stop.dollars:
        return f"reached stop.dollars={stop.dollars:g}"
    return None


def already_finished(last: Status, config: Config) -> bool:
    """Whether the run finished, and the stop conditions leave nothing to do."""
    done = last.env_steps, last.train_seconds, last.eval_score, last.dollars
    return last.state == "finished" and limit_reached(config.stop, *done) is not None


def lender(folder: RunFolder) -> Lender:
    """Another run's best policy, or its latest if none has been evaluated."""
    best = folder.policy("best")
    which: Which = "best" if best else "latest"
    if (policy := best or folder.policy("latest")) is None:
        raise BadInputError(f"--from {folder} holds no policy.")
    if isinstance(policy.info.network, TableInfo):
        raise BadInputError(f"--from {folder} holds a table, and not a network.")
    return Lender(Parent.of(folder, which, policy), policy)


def require_borrowable(lender: Lender, plan: Plan) -> None:
    folder, policy = lender.parent.run, lender.policy
    theirs, ours = policy.info, plan.policy_info()
    other = plan.config.model_copy(update={"network": theirs.network})
    for key, (their, our) in changes(other, plan.config).items():
        raise BadInputError(f"--from {folder} has {key}={their}, but this run has {our}.")
    if theirs.spec != ours.spec:
        raise BadInputError(
            f"--from {folder} takes stacks of shape {theirs.spec.stack_shape} and has "
            f"{theirs.spec.actions} actions. Its observations or actions differ from this run's "
            f"({ours.spec.stack_shape} and {ours.spec.actions})."
        )
    require_same_network(plan, policy.weights.tensors())
