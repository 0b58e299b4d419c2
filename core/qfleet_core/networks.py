"""The Q-network, from stored frames to action values."""

import torch
from torch import Tensor, nn

from qfleet_core.config_sections import NetworkConfig
from qfleet_core.histogram import Histogram
from qfleet_core.inputs import Readers, Stacks
from qfleet_core.layers import (
    Conv,
    Dense,
    Noise,
    PositionBias,
    Residual,
    ResidualConv,
    cosine_features,
    dueling,
)
from qfleet_core.own_network import OwnNetwork
from qfleet_core.spec import Spec
from qfleet_core.units import ValueScale

COSINES = 64


def _torso(config: NetworkConfig, image: tuple[int, int, int]) -> nn.Sequential:
    layers, channels = list[nn.Module](), image[0]
    if config.kind == "cnn":
        for width, kernel, stride in config.convolutions:
            layers += [Conv(channels, width, kernel, stride), nn.ReLU(inplace=True)]
            channels = width
        if config.position_bias:
            layers.insert(-1, PositionBias(nn.Sequential(*layers)(torch.zeros(image)).numel()))
        layers += [ResidualConv(channels) for _ in range(config.residual_layers)]
    else:
        for base in (16, 32, 32):
            width = base * config.impala_width
            layers += [Conv(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [Residual(width, config.spectral_norm) for _ in range(2)]
            channels = width
        layers.append(nn.ReLU())
    if config.pool_channels:
        layers += [Conv(channels, config.pool_channels, 1), nn.ReLU(inplace=True)]
    if config.pool_size:
        layers.append(nn.AdaptiveMaxPool2d(config.pool_size))
    return nn.Sequential(*layers)


class QNetwork(nn.Module):
    """A torso for each image, shared dense layers, and one output stream or a dueling pair."""

    def __init__(self, config: NetworkConfig, spec: Spec) -> None:
        super().__init__()
        self.spec, self.quantiles = spec, config.quantiles
        images = spec.images if config.has_torso else ()
        self.readers = Readers(spec, images, config)
        self.torsos, width = list[nn.Module](), 0
        for index, reader in enumerate(self.readers.each):
            torso = _torso(config, reader.image) if reader.image else nn.Sequential()
            self.torsos.append(torso)
            self.add_module(f"torso{index or ''}", torso)
            with torch.no_grad():
                width += torso(torch.zeros(1, *reader.shape)).numel()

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
            output = Dense(
                sizes[-1], outputs * (config.bins or 1), hidden=False, noisy=config.noisy
            )
            return nn.ModuleList([*layers, output])

        self.actions = stream(spec.actions)
        self.value = stream(1) if config.dueling else None
        self.histogram = Histogram(config.bins) if config.bins else None
        self.value_scale = ValueScale() if config.scale_values else None
        for each in self.torsos:
            each.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, stacks: Stacks, noise: Noise = None) -> Tensor:
        """Q-values. [B, stack, *frame] as stored -> [B, actions]

        A distributional network averages evenly spaced quantiles, so the result is repeatable.
        """
        if not self.quantiles:
            return self._head(self._features(stacks), noise)
        device = next(self.parameters()).device
        midpoints = (torch.arange(self.quantiles, device=device) + 0.5) / self.quantiles
        return self.returns(stacks, midpoints.unsqueeze(0), noise).mean(1)

    def returns(self, stacks: Stacks, fractions: Tensor | None, noise: Noise = None) -> Tensor:
        """The return's quantiles at `fractions` [B, N], or Q as the only one. -> [B, N, actions]"""
        features = self._features(stacks)
        if fractions is None:
            return self._head(features, noise).unsqueeze(1)
        embedded = self.fraction_embedding(cosine_features(fractions, COSINES))
        return self._head(features.unsqueeze(1) * embedded.to(features.dtype), noise)

    def logits(self, stacks: Stacks, noise: Noise = None) -> Tensor:
        """Of a network with a histogram. -> [B, actions, bins]"""
        return self._outputs(self._features(stacks), noise)

    def values(self, outputs: Tensor) -> Tensor:
        """Q-values, from the last layer's outputs or logits."""
        q = outputs if self.histogram is None else self.histogram.mean(outputs)
        return q if self.value_scale is None else self.value_scale.forward(q)

    def act_in(self, dtype: torch.dtype) -> None:
        """For a network that never trains: its largest matrices are rounded once, as they load."""
        self.readers.compute_in(dtype)
        for layer in self._first_dense():
            layer.weight.data = layer.weight.data.to(dtype)

    def rounded_matrices(self) -> list[str]:
        """The parameters that every pass first rounds to the dtype of the torso."""
        layers = {*self._first_dense(), *(m for m in self.modules() if isinstance(m, Conv))}
        return [
            name
            for prefix, layer in self.named_modules()
            for name, parameter in layer.named_parameters(prefix, recurse=False)
            if layer in layers and parameter.dim() > 1
        ]

    def _first_dense(self) -> list[Dense]:
        """The hidden layers that read nothing but feature maps."""
        if not all(reader.image for reader in self.readers.each):
            return []
        streams = [self.shared] if self.shared else [self.actions, self.value]
        firsts = (layers[0] for layers in streams if layers)
        return [first for first in firsts if isinstance(first, Dense) and first.hidden]

    def _features(self, stacks: Stacks) -> Tensor:
        parts = []
        for torso, x in zip(self.torsos, self.readers.read(stacks), strict=True):
            # A feature map is flattened in memory order.
            parts.append(torso(x).permute(0, 2, 3, 1).flatten(1) if x.dim() == 4 else x)
        x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        for layer in self.shared:
            x = layer(x)
        return x

    def _head(self, features: Tensor, noise: Noise) -> Tensor:
        return self.values(self._outputs(features, noise))

    def _outputs(self, features: Tensor, noise: Noise) -> Tensor:
        bins = self.histogram

        def run(stream: nn.ModuleList) -> Tensor:
            x = features
            for layer in stream:
                x = layer(x, noise)
            return x if bins is None else x.unflatten(1, (-1, len(bins.places)))

        outputs = run(self.actions)
        if self.value is not None:
            outputs = dueling(run(self.value), outputs, -1 if bins is None else 1)
        return outputs if bins is None else outputs + bins.prior


Network = QNetwork | OwnNetwork


def build_network(config: NetworkConfig, spec: Spec) -> Network:
    return OwnNetwork(config, spec) if config.is_own else QNetwork(config, spec)
