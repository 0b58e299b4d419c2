"""Taking weights out of a network, making them smaller for actors, and putting them in."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from qfleet_core.errors import BadInputError
from qfleet_core.records import Halved, Layout, Weights
from qfleet_core.spec import Array

_NORMALISED = ".parametrizations.weight."


def flat_state(network: nn.Module) -> tuple[Tensor, Layout]:
    """A copy of its parameters and buffers, still on the device."""
    state = network.state_dict()
    flat = torch.cat([tensor.reshape(-1).float() for tensor in state.values()])
    return flat, tuple((name, tuple(tensor.shape)) for name, tensor in state.items())


def get_weights(network: nn.Module, version: int) -> Weights:
    flat, layout = flat_state(network)
    return Weights(version, flat.cpu().numpy(), layout)


def halved(weights: Weights, names: Collection[str]) -> Halved:
    arrays = weights.tensors()
    for name in names:
        arrays[name] = torch.from_numpy(arrays[name]).bfloat16().view(torch.int16).numpy()
    return Halved(weights.version, arrays)


def require_same_shapes(ours: Mapping[str, Tensor], saved: Mapping[str, Array | Tensor]) -> None:
    """An own network, or an environment's spaces, may have been edited since `saved` was made."""
    for name in {**ours, **saved}:
        was, now = (tuple(x[name].shape) if name in x else "absent" for x in (saved, ours))
        if was != now:
            raise BadInputError(
                f"The saved weights do not fit the network: {name} was {was}, and is now {now}. "
                "Undo the change to the network or the environment, or train a new run."
            )


def set_weights(network: nn.Module, weights: Weights | Halved, fold: bool = False) -> None:
    """`fold` is for a network built without the spectral norm that trained the weights."""
    # torch.tensor copies: a buffer that came through Ray is read-only.
    state = {name: torch.tensor(array) for name, array in weights.tensors().items()}
    state |= {name: t.view(torch.bfloat16) for name, t in state.items() if t.dtype == torch.int16}
    if fold:
        _fold_spectral_norm(state)
    require_same_shapes(network.state_dict(), state)
    network.load_state_dict(state)


def _fold_spectral_norm(state: dict[str, Tensor]) -> None:
    """W / uᵀ W v, which torch would compute again in every pass."""
    for layer in {name.partition(_NORMALISED)[0] for name in state if _NORMALISED in name}:
        weight, u, v = (state.pop(layer + _NORMALISED + n) for n in ("original", "0._u", "0._v"))
        state[f"{layer}.weight"] = weight / u.dot(weight.flatten(1).mv(v))
