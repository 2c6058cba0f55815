"""A small model, and a timer that judges launches by a made-up rule."""

import math
from contextlib import nullcontext

import pytest
import torch

pytest.importorskip("triton")

from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.tables import MODEST
from redshard_router.settings import Settings
from redshard_server.models.load import open_model
from redshard_server.models.place import Place
from redshard_server.tune import attention, products, tuner
from redshard_server.tune.rig import Rig
from redshard_server.tune.store import Store
from redshard_server.worker.attention_setup import AttentionSetup
from redshard_server.worker.shard import ShardWorker
from tests.kernels.common import DEVICE
from tests.models.common import VOCAB
from tests.tune.common import Instant


class Machine:
    """Its kernels do nothing. A product is best with 32 rows, and the library is best for the head.
    Attention is best with 32 keys."""

    def __init__(self, folder, patch, dtype=torch.float32):
        self.settings, self.launched, self.timings = Settings(model=str(folder)), [], 0
        checkpoint, launcher = open_model(folder, self.settings), Launcher()
        config, self.ops = checkpoint.config, TritonOps(MODEST, launcher)
        self.setup = AttentionSetup(
            heads=config.heads, windows=config.windows, plain=True, max_rows=16, max_keys=512,
            dtype=dtype, device=DEVICE, processors=8, launcher=launcher,
        )  # fmt: skip
        model = checkpoint.declare(config, dtype, DEVICE, self.ops, Place())
        model.fill()
        self.worker = ShardWorker(model, self.setup.triton(MODEST), 16, 32, VOCAB)
        self.rig = Rig(dtype, DEVICE, 8, 1 << 16, self.seconds, Instant())
        self.patch = patch

    def disconnect(self):
        self.patch.setattr(Launcher, "__call__", lambda *_, **named: self.launched.append(named))
        self.patch.setattr(AttentionSetup, "error", lambda *_: 0)
        self.patch.setattr(AttentionSetup, "flash", lambda _, wanted, rest: (None, ""))
        self.patch.setattr(products, "worst_error", lambda *_: 0)
        self.patch.setattr(attention, "_CACHE_BYTES", 1 << 16)

    def seconds(self, work, graph=True):
        self.timings += 1
        self.launched.clear()
        work()
        ours = [launch for launch in self.launched if "BLOCK_N" in launch]
        if not ours:
            return 1.5
        return 1 + abs(math.log2(ours[-1]["BLOCK_N"] / 32)) + (ours[-1].get("N") == VOCAB)

    def start(self, cache, measured=False, **settings):
        self.timings = 0
        own = tuner.Tuner(
            Store(cache, {}), MODEST, measured, self.setup, lambda: nullcontext(self.rig)
        )
        own.tune(self.worker, self.ops, Settings(model="test", **settings))
        return own
