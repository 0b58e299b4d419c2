"""A Q-network with one gated residual block."""

from torch import nn


class GatedNetwork(nn.Module):
    """`shape` is that of one observation as qfleet hands it over: here (4,), for CartPole."""

    def __init__(self, shape, actions, width=64):
        super().__init__()
        self.embed = nn.Linear(shape[0], width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, actions))

    def forward(self, observations):
        """[batch, *shape] -> [batch, actions]"""
        x = self.embed(observations)
        return self.head(x + self.block(x))
