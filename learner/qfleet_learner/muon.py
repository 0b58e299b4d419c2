"""Muon (Jordan et al.): a matrix steps equally far in every direction of its gradient's momentum.

Torch's own always multiplies in bfloat16, which most CPUs only emulate, and reads its rate on the
host, which a CUDA graph cannot record.
"""

import math

import torch
from torch import Tensor, nn

from qfleet_core.layers import Dense

MOMENTUM = 0.9
_STEP_SIZE = 0.6
"""The root mean square of a step, in learning rates."""
_POLYNOMIALS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8366, -3.0525, 1.2012),
)
"""Each maps a singular value s to a s + b s³ + c s⁵. Together they take [0.01, 1] near 1."""


def hidden_matrices(network: nn.Module) -> list[str]:
    """The parameters that Muon suits: not biases, scales of noise or a built-in output layer."""
    outputs = {
        id(layer.weight)
        for layer in network.modules()
        if isinstance(layer, Dense) and not layer.hidden
    }
    return [
        name
        for name, parameter in network.named_parameters()
        if parameter.requires_grad and parameter.dim() > 1
        if id(parameter) not in outputs and not name.endswith("_sigma")
    ]


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Nearly U Vᵀ, where the matrix is U S Vᵀ, by Newton and Schulz's iteration in `dtype`."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    x: Tensor = (matrix / matrix.norm().clamp_min(1e-20)).to(dtype)
    for a, b, c in _POLYNOMIALS:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def step(
    weights: Tensor, gradient: Tensor, momentum: Tensor, rate: Tensor, dtype: torch.dtype
) -> None:
    """Moves the first three, which are matrices of one shape, in place."""
    momentum.lerp_(gradient, 1 - MOMENTUM)
    direction = orthogonalised(gradient.lerp_(momentum, MOMENTUM), dtype)
    weights.addcmul_(direction.float(), rate, value=-_STEP_SIZE * math.sqrt(max(weights.shape)))
