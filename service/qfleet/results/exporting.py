"""`qfleet.export`: a policy as an ONNX file, checked against the live policy before it is kept."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qfleet.capacity.host import refusing
from qfleet.results import atari_scores
from qfleet.results.policies import read_policy
from qfleet.runs.folder import Which
from qfleet.runs.storage import Location, Storage
from qfleet_core.errors import BadInputError, require_extra
from qfleet_core.policy import Policy
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy
from qfleet_core.serving import Port, Served, inputs_of, mask_name, memory_of, outputs_of
from qfleet_core.spec import Array, Leaf, Spec

_OPSET = 18
_MAX_WEIGHT_BYTES = 2 * 10**9  # one protobuf message
_TOLERANCE = 1e-4
"""Of the largest |Q|, or if that is smaller, of the scale on which values were learned."""
_NORMALISERS = (":NormalizeObservation", ":NormalizeReward")
_TRIAL_EPISODES = 8


@dataclass(frozen=True)
class Exported:
    path: Path
    policy: Which
    updates: int
    observation: str
    """What the input must be, in words. The file's metadata says the same."""
    inputs: list[Port]
    outputs: list[Port]
    observations_checked: int
    largest_difference: float
    """Between a Q-value of the file's and the live policy's."""


def export(
    run: Location,
    out: Location,
    policy: Which = "best",
    *,
    redis: str | None = None,
    trust: bool = False,
) -> Exported:
    """Writes the policy as one file that needs only onnxruntime. docs/export.md describes it."""
    path = Path(out).expanduser()
    if path.suffix != ".onnx" or path.is_dir():
        raise BadInputError(f"--out {out} should be a file whose name ends in .onnx.")
    require_extra("onnx", "Export", "onnx", "onnxruntime", "onnxscript")
    saved, which = read_policy(run, policy, redis, trust, env=False)
    if saved.weights.flat.nbytes > _MAX_WEIGHT_BYTES:
        raise BadInputError(f"The weights of {run} pass 2 GB, the most that one ONNX file holds.")
    live, spec = Policy(saved), saved.info.spec
    try:
        model = _convert(saved)
        checked, difference = _compare(model, live, saved.weights.tensors())
    except BadInputError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BadInputError(
            f"network.kind={saved.info.network.kind} cannot be exported: {cause}\nIt must use "
            "operators that ONNX has, take any batch size, and not branch on a tensor's values."
        ) from error
    with refusing(f"--out {out} cannot be written"):
        Storage(path.parent).write(path.name, model)
    ports = (inputs_of(spec), outputs_of(spec))
    return Exported(path, which, live.updates, _observation(live.info), *ports, checked, difference)


def _outside(info: PolicyInfo) -> list[dict[str, Any]]:
    """The wrappers whose work the graph does not do, innermost first."""
    inside = _NORMALISERS if info.env.conventions > 1 else ()
    return [
        wrapper.model_dump()
        for wrapper in info.env.wrappers
        if not (wrapper.id.startswith("gymnasium.") and wrapper.id.endswith(inside))
    ]


def _observation(info: PolicyInfo) -> str:
    stages = [f"{each['id']}({each['kwargs'] or ''})" for each in _outside(info)]
    if (game := atari_scores.game_settings(info.env)) and game["noop_max"] is not None:
        size = f"{game.get('img_height', 84)}×{game.get('img_width', 84)}"
        colour = "grey" if game.get("grayscale", True) else "in colour"
        stages[:0] = [f"Atari preprocessing ({game['frameskip']} frames a step, {size}, {colour})"]
    if not stages:
        return f"The observation of {info.env.id}, as it comes."
    return (
        f"Not the raw observation of {info.env.id}, but what comes out of "
        f"{', then '.join(stages)}. qfleet.make_env(run) gives that."
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks of its own deprecations, and of packages that it could also have used."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _convert(saved: SavedPolicy) -> bytes:
    info, ports = saved.info, inputs_of(saved.info.spec)
    examples = [torch.zeros((3, *port.shape), dtype=getattr(torch, port.dtype)) for port in ports]
    with _quietly():
        program = torch.onnx.export(
            Served(saved),
            (examples,),
            input_names=[port.name for port in ports],
            output_names=[port.name for port in outputs_of(info.spec)],
            dynamic_shapes=([{0: "batch"}] * len(ports),),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    facts = {"env_id": info.env.id, "updates": saved.weights.version}
    facts |= {"observation": _observation(info), "wrappers": json.dumps(_outside(info))}
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=str(value))
    return bytes(model.SerializeToString())


def _compare(model: bytes, live: Policy, weights: dict[str, Array]) -> tuple[int, float]:
    """Plays random episodes through both, the first alone and the rest as one batch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    spec, rng = live.info.spec, np.random.default_rng(0)
    steps, largest = spec.stack + 3, 0.0
    unit = float(weights.get("value_scale.scale", 1.0))
    for batch in (1, _TRIAL_EPISODES - 1):
        policies = [copy.copy(live) for _ in range(batch)]
        memory = {port.name: np.zeros((batch, *port.shape), port.dtype) for port in memory_of(spec)}
        for _ in range(steps):
            feed = _random_inputs(spec, weights, batch, rng)
            actions, q, *later = session.run(None, feed | memory)
            memory = dict(zip(memory, later, strict=True))
            for row, policy in enumerate(policies):
                largest = max(largest, _difference(policy, feed, row, actions[row], q[row], unit))
    return steps * _TRIAL_EPISODES, largest


def _difference(
    live: Policy, feed: dict[str, Array], row: int, action: Array, q: Array, unit: float
) -> float:
    spec = live.info.spec
    observation: dict[str | int, Any] = {}
    for leaf in spec.leaves:
        *outer, last = ("", *leaf.path)
        place = observation
        for key in outer:
            place = place.setdefault(key, {})
        place[last] = feed[leaf.name][row]
    mask = feed[mask_name(spec)][row].ravel() if spec.masked else None
    if spec.mask_in_observation:
        observation[""].setdefault("action_mask", mask)
    wanted = live.q_values(observation[""], mask)
    live.act(observation[""], mask)
    allowed = wanted != -np.inf
    difference = float(np.abs(q[allowed] - wanted[allowed]).max())
    tolerance = _TOLERANCE * max(unit, np.abs(wanted[allowed]).max())
    best = np.flatnonzero(wanted >= wanted.max() - 2 * tolerance)
    is_best = any(np.array_equal(action, spec.action(index)) for index in best.tolist())
    if not (difference <= tolerance and is_best and (q[~allowed] == -np.inf).all()):
        raise BadInputError(
            f"The exported graph disagrees with the policy: it gave action {action} and Q-values "
            f"{q} where the policy has {wanted}. Nothing was written."
        )
    return difference


def _random_inputs(
    spec: Spec, weights: dict[str, Array], batch: int, rng: np.random.Generator
) -> dict[str, Array]:
    """Floats are in the units that the policy knows. Others would all lie beyond its limits."""
    feed = {leaf.name: _random(leaf, batch, rng) for leaf in spec.leaves}
    for index, leaf in enumerate(spec.leaves):
        prefix = f"readers.{index}.standardiser"
        if leaf.dtype == "float32" and f"{prefix}.mean" in weights:
            feed[leaf.name] = (
                feed[leaf.name] * weights[f"{prefix}.scale"] + weights[f"{prefix}.mean"]
            )
    if spec.masked:
        allowed, always = rng.random((batch, spec.mask_size)) < 0.5, rng.integers(spec.actions)
        allowed[:, spec.combinations.mask_entries[always] if spec.combinations else always] = True
        like = feed.get(mask_name(spec), allowed)
        feed[mask_name(spec)] = allowed.reshape(like.shape).astype(like.dtype)
    return feed


def _random(leaf: Leaf, batch: int, rng: np.random.Generator) -> Array:
    shape = (batch, *leaf.shape)
    if leaf.states:
        firsts, counts = np.array(leaf.states).T
        return rng.integers(firsts, firsts + counts, (batch, len(firsts))).reshape(shape)
    if leaf.dtype == "uint8":
        return rng.integers(round(1 / leaf.scale), size=shape, dtype=np.uint8, endpoint=True)
    return rng.standard_normal(shape, np.float32)
