"""Adapters written by PEFT itself, and an engine that offers them as the API process would."""

import copy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model

from redshard_router.api.adapters import Adapters
from redshard_router.messages import Start
from redshard_router.settings import Settings
from tests.models import common


def fine_tuned(base, folder, seed=0, **options):
    """Saves a random adapter, and returns PEFT's model with it."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = get_peft_model(copy.deepcopy(base), config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.15, generator=generator)
    model.save_pretrained(folder)
    return model


def offered(folders, **settings):
    modules = tuple(f"{folder.name}={folder}" for folder in folders)
    return Adapters(Settings(model="test", lora_modules=modules, **settings), Path)


class Engine(common.Engine):
    def __init__(self, folder, adapters, **settings):
        with patch.object(common, "Start", partial(Start, adapters=adapters.room)):
            super().__init__(folder, dtype="float32", **settings)
        adapters.bind(self.ready)
