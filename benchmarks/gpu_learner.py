"""The learner alone, beside a plain PyTorch loop, for benchmarks/gpu.py."""

import copy
import gc
import itertools
import pickle
from collections.abc import Callable, Iterator
from statistics import median

import torch
from torch import nn
from torch.nn import functional

from data_path import random_packets
from measuring import median_and_spread
from peers.replay_meter import rates
from qfleet.capacity.plan import check_env
from qfleet.settings.sources import load_config
from qfleet_core.records import Draw, Priorities
from qfleet_learner.learner import Learner
from replay import RECORDED_TRANSITIONS, filled_replay

SAMPLES_PER_INSERT = 8
METHODS = {
    "`apex`": ("apex", {}),
    "`apex` without a graph": ("apex", {"learner.cuda_graph": False}),
    "`apex` in float32": ("apex", {"learner.precision": "float32"}),
    "`btr`": ("btr", {}),
}


class PlainNetwork(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        self.torso = nn.Sequential(*(nn.Sequential(each, nn.ReLU()) for each in layers))
        self.value, self.advantages = (
            nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, outputs))
            for outputs in (1, actions)
        )

    def forward(self, stacks: torch.Tensor) -> torch.Tensor:
        features = self.torso(stacks / 255).flatten(1)
        advantages = self.advantages(features)
        return self.value(features) + advantages - advantages.mean(1, keepdim=True)


def plain_loop(config, spec, device: str) -> Callable[[], int]:
    size, online = config.learner.batch_size, PlainNetwork(spec.actions).to(device)
    target, adam = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-4)
    stacks = torch.randint(256, (8 * size, *spec.stack_shape), dtype=torch.uint8, device=device)
    actions = torch.randint(spec.actions, (size, 1), device=device)
    rewards, weights = torch.rand(2, size, 1, device=device)

    def update() -> torch.Tensor:
        now, following = stacks[torch.randint(len(stacks), (2, size), device=device)]
        with torch.no_grad():
            best = online(following).argmax(1, keepdim=True)
            wanted = rewards + 0.97 * target(following).gather(1, best)
        q = online(now).gather(1, actions)
        adam.zero_grad()
        (weights * functional.mse_loss(q, wanted, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(online.parameters(), config.learner.max_gradient_norm)
        adam.step()
        return (wanted - q).detach()

    # Like qfleet, it waits for the device once in several updates.
    return lambda: len(torch.cat([update() for _ in range(config.learner.prefetch_batches)]).cpu())


def fed_learner(config, spec, recording: list[bytes]) -> tuple[Learner, Callable[[], int]]:
    (gate, replay), learner = filled_replay(config, recording), Learner(config, spec)
    packets = map(pickle.loads, itertools.cycle(recording))
    gate.limiter.forgive()

    def train_on_a_draw() -> int:
        while gate.may_insert:
            packet = next(packets)
            replay.insert(packet, gate.admit(len(packet.transitions), 0))
        part = replay.draw(gate.grant([replay.mass], learner.feed.state)[0])
        for result in learner.train(Draw(0, [part]), overlap=True):
            if isinstance(result, Priorities):
                replay.update_priorities(result)
        return len(part.keys)

    train_on_a_draw()
    while learner.feed.state[0].held.stop < replay.store.chunk_numbers.stop:
        train_on_a_draw()
    return learner, train_on_a_draw


def learner_rows(options) -> Iterator[tuple[str, ...]]:
    replay = {"capacity": options.transitions, "warmup_transitions": 0}
    work = {"env.id": "ALE/Seaquest-v5", "replay": replay, "stop.env_steps": None}
    work |= {"replay.samples_per_insert": SAMPLES_PER_INSERT, "actors.device": "cpu"}
    config = load_config("apex", work)
    spec = check_env(config).spec
    timing = {"seconds": options.seconds, "repeats": options.repeats}

    torch.backends.cudnn.benchmark = True
    update = plain_loop(config, spec, options.device)
    plain = rates(update, **timing)
    yield "Plain eager PyTorch", "float32", median_and_spread(plain), "1.00"
    for name, (preset, settings) in METHODS.items():
        if options.device == "cpu" and "learner.cuda_graph" in settings:
            continue
        config = load_config(preset, work | settings | {"learner.device": options.device})
        recording = list(map(pickle.dumps, random_packets(config, RECORDED_TRANSITIONS)))
        learner, train = fed_learner(config, spec, recording)
        ours = rates(train, **timing)
        ratio = f"{median(ours) / median(plain):.2f}" if preset == "apex" else ""
        yield name, learner.method, median_and_spread(ours), ratio
        del learner, train
        gc.collect()
        torch.cuda.empty_cache()  # the next cache is sized from the free memory
