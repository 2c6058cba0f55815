"""Chooses the code that runs a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings
from redshard_router.text.gguf_header import read_header
from redshard_server.models.base import Model
from redshard_server.models.config import ModelConfig, parse_config, read_config
from redshard_server.models.families import Unsupported
from redshard_server.models.llama import Llama
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights, open_weights

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    config: ModelConfig
    declare: Callable[[ModelConfig, torch.dtype, torch.device, TorchOps, Place], Model]
    """Builds the model, not yet filled, from that config or one with a shorter context."""


def open_model(folder: Path, settings: Settings) -> Checkpoint:
    """`folder` may be a GGUF file."""
    if folder.is_file():
        return _open_gguf(folder, settings)
    try:
        return _native(read_config(folder), partial(open_weights, folder, settings))
    except Unsupported as reason:
        log.info("Using Transformers' code, which is slower than the native code: %s", reason)
    from redshard_server.models.generic.checkpoint import TransformersCheckpoint  # takes seconds

    generic = TransformersCheckpoint(folder, settings)
    return Checkpoint(generic.config, generic.declare)


def _open_gguf(path: Path, settings: Settings) -> Checkpoint:
    from redshard_server.models.gguf.config import config_json
    from redshard_server.models.gguf.tensors import as_checkpoint, map_tensors

    metadata, entries = read_header(path)
    raw = config_json(metadata, mapped := map_tensors(path, entries))
    config = replace(parse_config(raw, path), gain_offset=0.0)  # the converter has added it
    paired = metadata["general.architecture"] == "llama"

    def weights(dtype: torch.dtype, device: torch.device) -> Weights:
        # Putting rows in order copies some, which a plan on the meta device does without.
        tensors, format = as_checkpoint(mapped, config, paired and device.type != "meta")
        return Weights(tensors, dtype, device, format, settings.quantize)

    return _native(config, weights)


def _native(
    config: ModelConfig, empty_weights: Callable[[torch.dtype, torch.device], Weights]
) -> Checkpoint:
    def declare(
        config: ModelConfig, dtype: torch.dtype, device: torch.device, ops: TorchOps, place: Place
    ) -> Model:
        if place.stages > 1 and device.type != "meta":  # only a whole model shows what is left over
            declare(config, dtype, torch.device("meta"), TorchOps(), Place())
        weights = empty_weights(dtype, device)
        model = Llama(config, weights, ops, place)
        weights.check(whole=place.stages == 1)
        return model

    return Checkpoint(config, declare)
