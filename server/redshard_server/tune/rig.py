"""What the contests on one device share."""

from typing import NamedTuple

import torch

from redshard_server.tune.search import Compiler
from redshard_server.tune.timer import Timer


class Rig(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    processors: int
    shared_bytes: int
    """The shared memory, or LDS, that one program may have."""
    timer: Timer
    compiler: Compiler
