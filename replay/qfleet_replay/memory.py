"""How much memory a replay takes."""

from qfleet_core.chunks import TRANSITION
from qfleet_core.config import Config
from qfleet_replay.store import CHUNK_OVERHEAD_BYTES
from qfleet_replay.sum_tree import SumTree


def table_bytes(capacity: int, prioritised: bool) -> int:
    """The part that does not depend on the frames."""
    return capacity * TRANSITION.itemsize + prioritised * SumTree.bytes_for(capacity)


def full_bytes(config: Config, capacity: int, chunk_bytes: int) -> int:
    """The size of a full replay of this capacity, if chunks compress to `chunk_bytes`."""
    chunks = capacity // config.chunk_steps + 1
    tables = config.shards * table_bytes(-(-capacity // config.shards), config.prioritised)
    return tables + chunks * (chunk_bytes + CHUNK_OVERHEAD_BYTES)
