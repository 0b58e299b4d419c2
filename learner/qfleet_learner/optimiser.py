"""Adam on one flat buffer, so that a step is a few kernels however many layers there are."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


def flatten(network: nn.Module) -> Tensor:
    """Moves a network's parameters, then its float buffers, into one tensor, and returns that."""
    tensors: list[Tensor] = [*network.parameters()]
    tensors += [buffer for buffer in network.buffers() if buffer.dtype == torch.float32]
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for tensor, part in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = part.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    return flat


def part_for(parameter: Tensor, moments: Tensor) -> Tensor:
    """The view of one of Adam's flat tensors that belongs to a flattened parameter."""
    return moments.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())


class FlatAdam:
    """Fused Adam with gradient clipping, for a network that `flatten` has put in `flat`."""

    def __init__(self, network: nn.Module, flat: Tensor, epsilon: float, max_norm: float | None):
        parameters: list[Tensor] = list(network.parameters())
        self._weights = flat[: sum(parameter.numel() for parameter in parameters)]
        self._gradient = torch.zeros_like(self._weights)
        for parameter in parameters:
            parameter.grad = part_for(parameter, self._gradient)
        self._epsilon, self._max_norm = epsilon, max_norm
        self.mean = torch.zeros_like(self._weights)
        self.variance = torch.zeros_like(self._weights)
        self.steps = flat.new_zeros(())
        self.learning_rate = flat.new_zeros(())
        """On the device, where a captured step reads it anew each time."""
        self.tensors = [self._gradient, self.mean, self.variance, self.steps]

    def step(self) -> Tensor:
        """Applies and clears the gradient, and returns its norm before clipping."""
        norm = self._gradient.dot(self._gradient).sqrt_()
        adam(
            [self._weights],
            [self._gradient],
            [self.mean],
            [self.variance],
            [],
            [self.steps],
            fused=True,
            grad_scale=(norm / self._max_norm).clamp_min_(1) if self._max_norm else None,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=self._epsilon,
            maximize=False,
        )
        self._gradient.zero_()
        return norm
