"""Has the tuner's processes compile for gfx90a, and prints what became of each candidate."""

import json
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.linear import Linear
from redshard_kernels.tables import MODEST
from redshard_kernels.tuning import Product
from redshard_server.tune.compiler import Compilers


def launch(rows, launcher):
    half = partial(torch.zeros, dtype=torch.float16)
    tile = Product(tokens=1, least=0, rows=rows, depth=64, warps=1, stages=1)
    ops, linear = TritonOps(MODEST, launcher), Linear(half(64, 64))
    ops.products.fused(tile, half(1, 64), None, linear, half(1, 64), THEN="store")


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("hip", "gfx90a", 64),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    outcomes = {}
    triton.knobs.compilation.listener = lambda cache_hit, **_: outcomes.update(cached=cache_hit)
    with closing(Compilers(1)) as compilers:
        compilers._children[0].process.kill()
        for name, rows in (("crashed", 4), ("invalid", 3), ("sound", 4)):
            error = compilers.submit(partial(launch, rows, Launcher())).exception()
            outcomes[name] = error and repr(error)
    with (launcher := Launcher()).compile_only():
        launch(4, launcher)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
