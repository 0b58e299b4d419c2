"""What only torch can say of a run. A supervisor that has no need of torch asks a child process."""

import functools
import os
import pickle
import subprocess
import sys
from typing import NamedTuple

from qfleet_core import gpus
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.errors import BadInputError, TrainingError
from qfleet_core.lasting import lasting
from qfleet_core.sizing import NetworkSize
from qfleet_core.spec import Spec

_ANSWER = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer()"
_PATIENCE_SECONDS = 300
_FEW_UNITS = 1000
"""With a weight between every two of them, a network takes 4 MB."""


class Survey(NamedTuple):
    network: NetworkSize
    gpu_bytes: int = 0
    """The whole memory of the GPU that the run would take here, if torch can use one."""
    gpu_fault: str | None = None


def survey(network: NetworkConfig, spec: Spec, wants_gpu: bool, may_load_torch: bool) -> Survey:
    if may_load_torch or network.is_own or "torch" in sys.modules:
        return _ask_torch(network, spec, wants_gpu)
    # Loading torch would add half to the start of a small run, to find that its network is nothing.
    units = spec.stack * sum(leaf.features for leaf in spec.leaves) + sum(network.hidden)
    units += spec.actions
    if network.kind == "mlp" and not (network.quantiles or wants_gpu) and units <= _FEW_UNITS:
        return Survey(NetworkSize(4 * units**2, 32 * units))
    return _ask_child(pickle.dumps((network, spec, wants_gpu)))


def _ask_torch(network: NetworkConfig, spec: Spec, wants_gpu: bool) -> Survey:
    import torch

    from qfleet_core.network_size import measure

    try:
        size = measure(network, spec)
    except RuntimeError as error:  # as when a layer's size overflows
        first_line = str(error).partition("\n")[0]
        raise BadInputError(f"The network cannot be built for {spec}: {first_line}") from None
    if not wants_gpu:
        return Survey(size)
    if fault := gpus.torch_fault():
        return Survey(size, gpu_fault=fault)
    # Asking for the free memory would leave a context on the card.
    return Survey(size, torch.cuda.get_device_properties(0).total_memory)


@functools.cache
def _ask_child(question: bytes) -> Survey:
    command = [sys.executable, "-P", "-c", _ANSWER, *filter(os.path.isabs, sys.path)]
    try:
        done = subprocess.run(
            command,
            input=question,
            capture_output=True,
            check=True,
            timeout=_PATIENCE_SECONDS,
            cwd="/",  # torch cannot load in a folder that is gone, as a job's may be
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        said = (error.stderr or b"").decode(errors="replace")
        raise TrainingError(f"A process with torch could not size the network.\n{said}") from None
    found: Survey | BadInputError = pickle.loads(done.stdout)
    if isinstance(found, BadInputError):
        raise found
    return found


def answer() -> None:
    """The child's side."""
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    found: Survey | BadInputError
    with lasting():
        try:
            found = _ask_torch(*pickle.load(sys.stdin.buffer))
        except BadInputError as error:
            found = error
    output.write(pickle.dumps(found))
    output.flush()
