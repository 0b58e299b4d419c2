"""`qfleet.check`: a rehearsal of a run, which starts no Ray and writes nothing."""

import sys
import time
from collections.abc import Callable
from contextlib import closing

import torch
from pydantic import BaseModel

from qfleet.capacity import machine
from qfleet.capacity.footprint import Footprint
from qfleet.capacity.plan import Plan, check_env, plan_local
from qfleet.settings.sources import Source, load_config
from qfleet.training.forecast import Forecast, Speeds, forecast
from qfleet.user_code import bundle
from qfleet_actors.actor import Actor
from qfleet_core.config_sections import StopConfig
from qfleet_core.config_text import Overrides
from qfleet_core.errors import BadInputError
from qfleet_core.patching import replaced
from qfleet_core.records import Draw, Packet
from qfleet_core.seeds import keeping_globals
from qfleet_core.spec import Spec
from qfleet_learner.learner import Learner
from qfleet_replay.gate import Gate
from qfleet_replay.memory import full_bytes
from qfleet_replay.replay import Replay

_KEPT_PACKETS = 8


class Checkup(BaseModel, frozen=True):
    env_id: str
    spec: Spec
    network: str
    standardised: bool
    network_bytes: int
    local_files: list[str]
    """The user's own modules and data, which travel to workers and are stored in the run."""
    replay_bytes: int
    """When full, if frames compress as they did in random play."""
    other_bytes: int
    """Processes, networks, messages and the learner's cache, each at its peak."""
    free_bytes: int
    cores: int
    speeds: Speeds
    forecast: Forecast


@keeping_globals()
def check(config: Source, overrides: Overrides = (), *, seconds: float = 2.0) -> Checkup:
    """Makes every check that `train` would, then times an actor and the learner for `seconds` each.

    Raises BadInputError where `train` on this machine would.
    """
    if not 0 < seconds <= 600:
        raise BadInputError(f"seconds={seconds} should be above 0, and at most 600.")
    with replaced(sys, dont_write_bytecode=True):
        settings, free_bytes = load_config(config, overrides), machine.free_memory_bytes()
        found = check_env(settings)
        plan = plan_local(settings, found, serial=False)
        settings, files = plan.config, bundle.gather(plan.policy_info())
        speeds = _measure(plan, seconds)
    return Checkup(
        env_id=settings.env.id,
        spec=plan.spec,
        network=settings.network.kind,
        standardised=settings.network.standardise_observations,
        network_bytes=plan.sizes.network.weight_bytes,
        local_files=list(files),
        replay_bytes=full_bytes(settings, settings.replay.capacity, found.chunk_bytes),
        other_bytes=Footprint(settings, plan.spec, plan.sizes).local_bytes(),
        free_bytes=free_bytes,
        cores=plan.cores,
        speeds=speeds,
        forecast=forecast(settings, speeds, plan.cores),
    )


def _measure(plan: Plan, seconds: float) -> Speeds:
    config = plan.config
    # A replay that is warm at once, and never makes the learner wait.
    free_running = {"enabled": True, "warmup_transitions": 0, "samples_per_insert": 1e12}
    replay_config = config.replay.model_copy(
        update=free_running | {"shards": 1, "prioritised": config.prioritised}
    )
    trial = config.model_copy(update={"replay": replay_config, "stop": StopConfig()})
    learner, gate = Learner(trial, plan.spec), Gate(trial)
    replay, weights = Replay(trial, plan.replay_budget_bytes, 0), learner.weights()

    torch.set_num_threads(config.actors.threads)
    packets: list[Packet] = []
    with closing(Actor(config, plan.spec, index=0)) as actor:
        actor.load(weights)

        def act() -> int:
            if (packet := actor.step()) and len(packets) < _KEPT_PACKETS:
                packets.append(packet)
            return config.actors.envs_per_actor

        rows_per_second = _rate(act, seconds)
        while not packets:
            act()
    # A row in which an environment only resets is no env step.
    sent = [len(packet.transitions) for packet in packets]
    real_share = sum(sent) / (packets[-1].sequence * config.packet_transitions)
    for packet in packets:
        replay.insert(packet, gate.admit(len(packet.transitions), 0))

    threads = plan.learner_threads(plan.cores, [config.actors.first_count * config.actors.threads])
    learner.step.use_threads(threads)

    def learn() -> int:
        before, requests = learner.step.updates, gate.grant([replay.mass], learner.feed.state)
        list(learner.train(Draw(0, [replay.draw(requests[0])])))
        return (learner.step.updates - before) * config.learner.batch_size

    return Speeds(
        actor_env_steps_per_second=rows_per_second * real_share,
        learner_samples_per_second=_rate(learn, seconds),
        learner_device=learner.device.type,
        learner_threads=threads,
    )


def _rate(work: Callable[[], int], seconds: float) -> float:
    """Units a second, leaving out a first call, unless that alone takes all the time."""
    started = time.perf_counter()
    done = work()
    if time.perf_counter() - started < 2 * seconds:
        started, done = time.perf_counter(), 0
    while not done or time.perf_counter() - started < seconds:
        done += work()
    return done / (time.perf_counter() - started)
