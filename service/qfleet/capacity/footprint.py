"""The most memory that each of a run's processes holds.

Each figure counts the copies that the code keeps. benchmarks/memory_forecast.py measures them.
"""

import math
from dataclasses import dataclass, field

from qfleet.runs.roles import Role
from qfleet_core.config import Config
from qfleet_core.sizing import NetworkSize, cache_slots, update_bytes
from qfleet_core.spec import Spec
from qfleet_replay.replay import MAX_ARRIVALS

TORCH_PROCESS_BYTES = 250_000_000
OBJECT_STORE_BYTES = 1_000_000_000
"""Room for weights, draws and checkpoint files in transit. Only what is used is ever touched."""
_PLAIN_PROCESS_BYTES = 120_000_000
_CUDA_BYTES = 1_500_000_000
"""An allowance for CUDA's libraries in the host's memory."""
_RAY_BYTES = 300_000_000
_ENV_PROCESS_BYTES = 60_000_000


@dataclass(frozen=True)
class Sizes:
    """What the checks before a run have measured."""

    network: NetworkSize = field(default_factory=NetworkSize)
    chunk_bytes: int = 0
    """Compressed."""
    learner_has_gpu: bool = False


@dataclass
class Footprint:
    """All but the replay's contents. A `serial` run has one process, and copies no messages."""

    config: Config
    spec: Spec
    sizes: Sizes
    serial: bool = False

    def __post_init__(self) -> None:
        self._packet = self.config.actors.envs_per_actor * self.sizes.chunk_bytes
        self._raw_chunk = self.config.chunk_frames * self.spec.frame_bytes
        self._weights = self.sizes.network.weight_bytes

    @property
    def roles(self) -> dict[Role, int]:
        """For one process of each."""
        config, envs = self.config, self.config.actors.envs_per_actor
        waiting = config.actors.first_count * self._packet
        shard = _PLAIN_PROCESS_BYTES + (2 * self._draw + 2 * waiting) // config.shards
        # One packet is built, one awaits its receipt, and Ray copies that twice.
        packets = 2 * self._packet * (1 if self.serial else 2)
        return {
            "learner": self._learner,
            "replay": 0 if self.serial else shard,
            "evaluator": self._player(max(1, min(envs, config.eval.episodes))),
            "actor": self._player(envs) + envs * self._raw_chunk + packets,
        }

    def home_bytes(self) -> int:
        """For the node of a cluster that holds all roles but the actors."""
        roles = self.roles
        return roles["learner"] + self.config.shards * roles["replay"] + roles["evaluator"]

    def local_bytes(self) -> int:
        """For a machine that holds the whole run."""
        # The latest, the evaluated and the best policy, and a checkpoint's five as it is packed.
        supervisor = 13 * self._weights
        actors = self.config.actors.first_count * self.roles["actor"]
        roles = self.home_bytes() + actors + supervisor
        if self.serial:
            return roles + TORCH_PROCESS_BYTES
        return roles + _PLAIN_PROCESS_BYTES + _RAY_BYTES + self._object_store

    @property
    def update_bytes(self) -> int:
        return update_bytes(self.config, self.spec, self.sizes.network)

    @property
    def _learner(self) -> int:
        # A checkpoint and a broadcast copy five networks. A draw is read while the last is held.
        sent = 5 * self._weights + 2 * self._draw
        if self.sizes.learner_has_gpu:
            return self._process("cuda") + sent
        slots = cache_slots(self.config, self.spec)
        return self._process("cpu") + sent + self.update_bytes + slots * self._raw_chunk

    def _player(self, envs: int) -> int:
        frames = (self.spec.stack + 2) * self.spec.frame_bytes
        process = _ENV_PROCESS_BYTES * self.spec.habits.own_process
        each = frames + self.sizes.network.sample_bytes + process
        return self._process(self.config.actors.device) + 2 * self._weights + envs * each

    def _process(self, device: str) -> int:
        return (0 if self.serial else TORCH_PROCESS_BYTES) + _CUDA_BYTES * (device == "cuda")

    @property
    def _object_store(self) -> int:
        """A message too large for the store goes through a file, which is mapped as well."""
        messages = 8 * self._weights + 2 * self.config.actors.first_count * self._packet
        return min(messages + 2 * self._draw, max(OBJECT_STORE_BYTES, self._draw))

    @property
    def _draw(self) -> int:
        """The chunks of one draw: those new to the cache, and the sampled ones that it lacks."""
        if self.serial:
            return 0
        config, samples = self.config, self.config.slack_samples
        stored = config.replay.capacity // config.chunk_steps + 1
        cached = min(stored, cache_slots(config, self.spec))
        packets = config.actors.first_count * config.packet_transitions
        new = max(config.warmup_transitions, samples / config.samples_per_insert + packets)
        arrivals = min(cached, config.shards * MAX_ARRIVALS, new / config.chunk_steps)
        # Each batch is spread evenly over the replay, so its samples seldom share a chunk.
        missed_by_all = max(0, 1 - config.learner.batch_size / stored)
        misses = (stored - cached) * (1 - missed_by_all**config.learner.prefetch_batches)
        return math.ceil(arrivals + misses) * self.sizes.chunk_bytes
