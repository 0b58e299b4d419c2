"""The Q-network, from stored frames to action values."""

import math

import torch
from torch import Tensor, nn

from qfleet_core.config import NetworkConfig
from qfleet_core.layers import Dense, Noise, Residual, cosine_features, dueling
from qfleet_core.records import Weights
from qfleet_core.spec import Spec

COSINES = 64


def _torso(config: NetworkConfig, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    if config.kind == "cnn":
        for width, kernel, stride in config.convolutions:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU(inplace=True)]
            channels = width
    else:
        for base in (16, 32, 32):
            width = base * config.impala_width
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [Residual(width, config.spectral_norm) for _ in range(2)]
            channels = width
        layers.append(nn.ReLU())
    if config.pool_size:
        layers.append(nn.AdaptiveMaxPool2d(config.pool_size))
    return nn.Sequential(*layers)


class QNetwork(nn.Module):
    """Input scaling, a torso, shared dense layers, and one output stream or a dueling pair."""

    def __init__(self, config: NetworkConfig, spec: Spec) -> None:
        super().__init__()
        self.spec, self.quantiles = spec, config.quantiles
        self.torso = None
        width = math.prod(spec.stack_shape) * (spec.states or 1)
        if config.kind != "mlp":
            assert spec.image_shape is not None
            self.torso = _torso(config, spec.image_shape[0])
            with torch.no_grad():
                width = self.torso(torch.zeros(1, *spec.image_shape)).numel()

        self.shared = nn.ModuleList()
        for size in config.hidden[:-1]:
            self.shared.append(Dense(width, size, hidden=True, norm=config.layer_norm))
            width = size
        if config.quantiles:
            self.fraction_embedding = Dense(COSINES, width, hidden=True)

        def stream(outputs: int) -> nn.ModuleList:
            sizes = [width, *config.hidden[-1:]]
            layers = [
                Dense(width, size, hidden=True, norm=config.layer_norm, noisy=config.noisy)
                for size in sizes[1:]
            ]
            output = Dense(sizes[-1], outputs, hidden=False, noisy=config.noisy)
            return nn.ModuleList([*layers, output])

        self.actions = stream(spec.actions)
        self.value = stream(1) if config.dueling else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, stacks: Tensor, noise: Noise = None) -> Tensor:
        """Q-values. [B, stack, *frame] as stored -> [B, actions]

        A distributional network averages evenly spaced quantiles, so the result is repeatable.
        """
        if not self.quantiles:
            return self._head(self._features(stacks), noise)
        midpoints = (torch.arange(self.quantiles, device=stacks.device) + 0.5) / self.quantiles
        return self.returns(stacks, midpoints.unsqueeze(0), noise).mean(1)

    def returns(self, stacks: Tensor, fractions: Tensor | None, noise: Noise = None) -> Tensor:
        """The return's quantiles at `fractions` [B, N], or Q as the only one. -> [B, N, actions]"""
        features = self._features(stacks)
        if fractions is None:
            return self._head(features, noise).unsqueeze(1)
        embedded = self.fraction_embedding(cosine_features(fractions, COSINES))
        return self._head(features.unsqueeze(1) * embedded, noise)

    def _features(self, stacks: Tensor) -> Tensor:
        spec = self.spec
        if spec.states:
            states = torch.arange(spec.states, device=stacks.device) + spec.first_state
            x = (stacks.unsqueeze(-1) == states).flatten(1).float()
        elif self.torso is None:
            x = self._scaled(stacks.flatten(1))
        else:
            images = stacks.movedim(-1, 2) if spec.channels_last else stacks
            images = images.reshape(-1, *spec.image_shape or ())
            # Reordered while the pixels are still bytes, and flattened in memory order.
            images = self._scaled(images.contiguous(memory_format=torch.channels_last))
            x = self.torso(images).permute(0, 2, 3, 1).flatten(1)
        for layer in self.shared:
            x = layer(x)
        return x

    def _scaled(self, x: Tensor) -> Tensor:
        return (
            x.float()
            if self.spec.scale == 1
            else x.to(torch.float32, copy=True).mul_(self.spec.scale)
        )

    def _head(self, features: Tensor, noise: Noise) -> Tensor:
        def run(stream: nn.ModuleList) -> Tensor:
            x = features
            for layer in stream:
                x = layer(x, noise)
            return x

        actions = run(self.actions)
        return actions if self.value is None else dueling(run(self.value), actions)


def get_weights(network: nn.Module, version: int) -> Weights:
    state = network.state_dict()
    flat = torch.cat([tensor.reshape(-1) for tensor in state.values()]).cpu().numpy()
    return Weights(version, flat, tuple((name, tuple(t.shape)) for name, t in state.items()))


def set_weights(network: nn.Module, weights: Weights) -> None:
    # torch.tensor copies: a buffer that came through Ray is read-only.
    network.load_state_dict({name: torch.tensor(a) for name, a in weights.tensors().items()})
