"""Which device the learner takes, and how much of a GPU's memory its cache does."""

import torch

from qfleet_core import gpus, network_size
from qfleet_core.config import Config
from qfleet_core.errors import TrainingError
from qfleet_core.sizing import cache_misfit, cache_slots, gpu_cache_bytes, update_bytes
from qfleet_core.spec import Spec


def choose_device(setting: str, granted_gpu: bool = False) -> torch.device:
    """The CPU, if that was asked for or there is no card. `granted_gpu` is a scheduler's word."""
    if setting == "cpu":
        return torch.device("cpu")
    if not (fault := gpus.torch_fault()):
        return torch.device("cuda")
    if setting == "cuda" or granted_gpu or gpus.has_card():
        raise TrainingError(gpus.refusal("learner.device", setting, fault))
    return torch.device("cpu")


def gpu_slots(config: Config, spec: Spec) -> int:
    free_bytes = torch.cuda.mem_get_info()[0]
    if misfit := cache_misfit(config, spec, free_bytes):
        raise TrainingError(misfit)
    working_bytes = update_bytes(config, spec, network_size.measure(config.network, spec))
    return cache_slots(config, spec, gpu_cache_bytes(config, free_bytes, working_bytes))
