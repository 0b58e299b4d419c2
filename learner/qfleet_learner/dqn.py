"""Deep Q-learning's objective, with its double, gap-widening, quantile and histogram forms."""

import torch
from torch import Generator, Tensor

from qfleet_core import histogram
from qfleet_core.config import Config
from qfleet_core.encoding import forbidden
from qfleet_core.networks import Network
from qfleet_learner import losses, targets
from qfleet_learner.feed import Batch
from qfleet_learner.objective import Outcome


class DQN:
    """Regresses the value of the action taken toward Bellman's backup. Priorities are |δ|."""

    def __init__(self, config: Config) -> None:
        self._config = config.learner
        self.separable = not config.network.quantiles

    def __call__(self, online: Network, target: Network, batch: Batch, noise: Generator) -> Outcome:
        with torch.no_grad():
            wanted = self._targets(online, target, batch, noise)
        fit = self._classify if online.histogram else self._regress
        return fit(online, batch, wanted, noise)

    def _regress(self, online: Network, batch: Batch, wanted: Tensor, noise: Generator) -> Outcome:
        fractions = _fractions(online, batch, noise)
        returns = online.returns(batch.observations, fractions, noise)
        q, wanted = self._aim(online, batch, returns.detach(), wanted)
        predicted, errors = targets.pick(returns, batch.actions), (wanted.mean(1) - q).abs_()
        if values := online.value_scale:
            predicted, wanted = predicted / values.scale, wanted / values.scale
        if fractions is None:
            each = losses.td_loss(predicted, wanted, self._config.loss).squeeze(1)
        else:
            each = losses.quantile_loss(predicted, fractions, wanted, self._config.loss)
        return Outcome(each, errors, {"q_mean": q, "td_error": errors})

    def _classify(self, online: Network, batch: Batch, wanted: Tensor, noise: Generator) -> Outcome:
        assert online.histogram
        logits = online.logits(batch.observations, noise)
        q, wanted = self._aim(online, batch, online.values(logits.detach()).unsqueeze(1), wanted)
        unit = online.value_scale.scale if online.value_scale else q.new_ones(())
        limit = histogram.LIMIT * unit
        held = wanted.squeeze(1).clamp(-limit, limit)
        taken = targets.pick(logits.transpose(1, 2), batch.actions)
        each = losses.histogram_loss(taken, online.histogram.around(held / unit))
        errors, beyond = (held - q).abs_(), (wanted.squeeze(1).abs() > limit).float()
        metrics = {"q_mean": q, "td_error": errors, "targets_beyond_bins": beyond}
        return Outcome(each, errors, metrics)

    def _aim(
        self, online: Network, batch: Batch, returns: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The taken action's Q, and its targets less their share of its gap. -> [B], [B, N]"""
        q = targets.pick(returns, batch.actions).mean(1)
        if share := self._config.action_gap:
            choices = _allowed(online, returns.mean(1), batch.observations)
            wanted = targets.widen_gap(wanted, choices, q, share)
        return q, wanted

    def _targets(self, online: Network, target: Network, batch: Batch, noise: Generator) -> Tensor:
        config = self._config
        valuer = target if config.target_network else online
        following = online.readers.read(batch.next_observations)
        returns = valuer.returns(following, _fractions(online, batch, noise), noise)
        double = config.double and config.target_network
        chooser_q = online(following, noise) if double else returns.mean(1)
        chooser_q = _allowed(online, chooser_q, batch.next_observations)
        if not config.munchausen:
            values = targets.greedy_value(returns, chooser_q)
            return targets.bootstrap(batch.rewards, batch.discounts, values)
        temperature, scale = config.munchausen_temperature, config.munchausen_scale
        q = _allowed(online, valuer(batch.observations, noise), batch.observations)
        rewards = batch.rewards + targets.munchausen_bonus(q, batch.actions, temperature, scale)
        values = targets.soft_value(returns, chooser_q, temperature)
        return targets.bootstrap(rewards, batch.discounts, values)


def _allowed(network: Network, q: Tensor, stacks: Tensor) -> Tensor:
    """Q-values, with −∞ for forbidden actions, which no maximum or softmax then chooses."""
    barred = forbidden(network.spec, stacks[:, -1])
    return q if barred is None else q.masked_fill(barred, -torch.inf)


def _fractions(network: Network, batch: Batch, noise: Generator) -> Tensor | None:
    if not network.quantiles:
        return None
    shape = (len(batch.actions), network.quantiles)
    return torch.rand(shape, generator=noise, device=batch.actions.device)
