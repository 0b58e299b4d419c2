"""Penalties on TD errors, and the weights that undo prioritised sampling."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from qfleet_core.spec import Array

Penalty = Literal["huber", "squared"]


def td_loss(predicted: Tensor, targets: Tensor, penalty: Penalty) -> Tensor:
    """½δ² for each element. Huber's loss continues linearly beyond |δ| = 1."""
    if penalty == "huber":
        return functional.huber_loss(predicted, targets, reduction="none")
    return 0.5 * functional.mse_loss(predicted, targets, reduction="none")


def quantile_loss(
    predicted: Tensor, fractions: Tensor, targets: Tensor, penalty: Penalty
) -> Tensor:
    """Quantile regression (Dabney et al., IQN): summed over predictions, averaged over targets.

    predicted, fractions: [B, N]; targets: [B, M] -> [B]
    """
    shape = (*predicted.shape, targets.shape[1])
    predicted, targets = predicted.unsqueeze(2).expand(shape), targets.unsqueeze(1).expand(shape)
    asymmetry = (fractions.unsqueeze(2) - (targets < predicted).float()).abs()
    return (asymmetry * td_loss(predicted, targets, penalty)).mean(2).sum(1)


def histogram_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with the target's probabilities. [B, bins], [B, bins] -> [B]"""
    return functional.cross_entropy(logits, targets, reduction="none")


def importance_weights(probabilities: Array, exponent: float) -> Array:
    """(N p)^−β over its largest value in the batch (Schaul et al.). [..., B] -> [..., B]"""
    weights: Array = (probabilities.min(-1, keepdims=True) / probabilities) ** exponent
    return weights
