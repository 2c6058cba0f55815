"""Turns the exception that ends an engine or a rank into one line for the API process."""

import logging

import torch

from redshard_router.messages import Failed
from redshard_router.settings import StartupError

log = logging.getLogger(__name__)


def explain(error: Exception) -> Failed:
    if isinstance(error, StartupError):
        return Failed(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return Failed(f"the device is out of memory: {str(error).partition(' Of the')[0]}")
    log.error("The engine failed", exc_info=error)
    return Failed(f"the engine failed: {error!r}")
