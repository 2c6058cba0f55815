"""Chooses the code that runs a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings
from redshard_server.models.base import Model
from redshard_server.models.config import ModelConfig, read_config
from redshard_server.models.llama import Llama
from redshard_server.models.place import Place
from redshard_server.models.weights import open_weights


class Checkpoint(NamedTuple):
    config: ModelConfig
    declare: Callable[[ModelConfig, torch.dtype, torch.device, TorchOps, Place], Model]
    """Builds the model, not yet filled, from that config or one with a shorter context."""


def open_model(folder: Path, settings: Settings) -> Checkpoint:
    def declare(
        config: ModelConfig, dtype: torch.dtype, device: torch.device, ops: TorchOps, place: Place
    ) -> Model:
        weights = open_weights(folder, settings, dtype, device)
        model = Llama(config, weights, ops, place)
        weights.check(whole=place.stages == 1)
        return model

    return Checkpoint(read_config(folder), declare)
