"""How much memory a network takes, by building and running it."""

import torch
from torch import Tensor

from qfleet_core.config_sections import NetworkConfig
from qfleet_core.networks import Network, build_network
from qfleet_core.own_network import blank_stacks
from qfleet_core.sizing import NetworkSize
from qfleet_core.spec import Spec

_QUICK_BYTES = 100_000_000
"""Up to this size, real weights are made sooner than torch loads what runs a network without."""


def measure(config: NetworkConfig, spec: Spec) -> NetworkSize:
    """A large built-in network is given no memory, so it may be of any size."""
    with torch.random.fork_rng(devices=[]):
        with torch.device("cpu" if config.is_own else "meta"):
            network = build_network(config, spec)
        weights = 4 * sum(tensor.numel() for tensor in network.state_dict().values())
        if not config.is_own and weights <= _QUICK_BYTES:
            network = build_network(config, spec)
        return NetworkSize(weights, _kept_bytes(network, 3) - _kept_bytes(network, 2))


def _kept_bytes(network: Network, samples: int) -> int:
    """What a forward pass keeps for the backward one, weights included."""
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            kept[id(storage)] = storage

    with next(network.parameters()).device:
        stacks = blank_stacks(network.spec, samples)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: stacks):
        network(stacks)
    return sum(storage.nbytes() for storage in kept.values())
