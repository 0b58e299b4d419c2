"""What Q is regressed toward. B is the batch, A the actions, N the quantiles (or 1)."""

import torch
from torch import Tensor


def pick(returns: Tensor, actions: Tensor) -> Tensor:
    """Each sample's returns for one action. [B, N, A], [B] -> [B, N]"""
    return returns.gather(2, actions.view(-1, 1, 1).expand(-1, returns.shape[1], 1)).squeeze(2)


def greedy_value(returns: Tensor, chooser_q: Tensor) -> Tensor:
    """The returns of the action that `chooser_q` rates best. [B, N, A], [B, A] -> [B, N]

    With the target network's own Q this is DQN's maximum (Mnih et al.), and with the online
    network's it is Double DQN (van Hasselt et al.).
    """
    return pick(returns, chooser_q.argmax(1))


def soft_value(returns: Tensor, chooser_q: Tensor, temperature: float) -> Tensor:
    """Σ π (returns − τ ln π), for π = softmax(chooser_q / τ). [B, N, A], [B, A] -> [B, N]"""
    log_policy = torch.log_softmax(chooser_q / temperature, 1).unsqueeze(1)
    log_policy = log_policy.clamp_min(-1e4)  # π is still exactly 0, and 0 × ∞ is avoided
    return (log_policy.exp() * (returns - temperature * log_policy)).sum(2)


def munchausen_bonus(q: Tensor, actions: Tensor, temperature: float, scale: float) -> Tensor:
    """α clip(τ ln π(action), −1, 0) (Vieillard et al., Munchausen RL). [B, A], [B] -> [B]"""
    log_policy = torch.log_softmax(q / temperature, 1).gather(1, actions.unsqueeze(1)).squeeze(1)
    return scale * (temperature * log_policy).clamp(-1, 0)


def widen_gap(targets: Tensor, q: Tensor, taken_q: Tensor, share: float) -> Tensor:
    """y − α (max Q − Q(action)) (Bellemare et al., Increasing the Action Gap).

    [B, N], [B, A], [B] -> [B, N]
    """
    return targets - share * (q.amax(1) - taken_q).unsqueeze(1)


def bootstrap(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Bellman's backup. [B], [B], [B, N] -> [B, N]"""
    return torch.addcmul(rewards.unsqueeze(1), discounts.unsqueeze(1), next_values)
