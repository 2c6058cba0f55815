"""Compiles what a worker would launch on a GPU that is not here, and prints each kernel as JSON.

python -m tests.kernels.cross_compile gfx90a llama-8b:bfloat16 smollm:float32 gptq:float16
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from redshard_kernels.delta.types import DeltaShape
from redshard_kernels.experts import Mixture
from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.lora import TritonLora
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.linear import Linear
from redshard_kernels.lora import CUTS, Bank, Tiles
from redshard_kernels.packed import Packed
from redshard_kernels.quantised import Quantised, Scheme
from redshard_kernels.tables import tuning_for
from redshard_kernels.tuning import Product
from redshard_kernels.types import Heads, Norm
from redshard_server.models.config import ModelConfig
from redshard_server.models.llama import Llama
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights
from redshard_server.worker.shard import ShardWorker

CPU = torch.device("cpu")
TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
    "sm_90": GPUTarget("cuda", 90, 32),
}
COMMON = {
    "windows": (0,), "max_length": 4096, "eps": 1e-5, "tied": True, "dtype": None,
    "rope": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": None},
    "qkv_bias": False, "out_bias": False, "mlp_bias": False, "head_norms": False,
}  # fmt: skip
SHAPES = {
    "llama-8b": {"vocab": 128256, "hidden": 4096, "mlp": 14336, "heads": Heads(32, 8, 128)},
    "smollm": {"vocab": 49152, "hidden": 960, "mlp": 2560, "heads": Heads(15, 5, 64)},
    "int8-cache": {
        "vocab": 64, "hidden": 64, "mlp": 64, "heads": Heads(32, 8, 128), "int8_cache": True,
    },
    "qwen": {
        "vocab": 151936, "hidden": 3584, "mlp": 18944, "heads": Heads(28, 4, 128),
        "qkv_bias": True, "head_norms": True, "cap": 30.0, "sinks": True, "windows": (0, 1024),
        "kinds": ("linear_attention", "sliding_attention"),
        "delta": DeltaShape(16, 32, 128, 128, 4),
    },
}  # fmt: skip
LAYOUTS = {
    "gptq": Scheme("int4", 128, torch.float16, torch.uint8),
    "q4_k": Scheme("int4", 32, torch.float32, torch.float32),
    "q5_k+q6_k": Scheme("int8", 16, torch.float32, torch.float32),
    "int8": Scheme("int8", 0, torch.float32),
    "fp8": Scheme("fp8", 128, torch.float32),
    "mxfp4": Scheme("fp4", 32, torch.uint8),
}


class NoVendorProducts(TorchFunctionMode):
    """They would really run, on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return args[0].new_empty(len(args[0]), len(args[1]))
        return args[0] if function is torch.Tensor.addmm_ else function(*args, **kwargs or {})


def blank(rows, columns, dtype, scheme=None, order=None):
    if scheme:
        return Quantised.empty(scheme, rows, columns, CPU, order)
    return torch.empty(rows, columns, dtype=dtype)


def launch_model(shape, ops, dtype):
    config, tuning = ModelConfig(**COMMON | SHAPES[shape]), ops.products.tuning
    model = Llama(config, Weights({}, dtype, CPU), ops, Place())
    attention = TritonAttention(config.heads, dtype, 128, tuning, 104, ops.launch, CPU)
    worker = ShardWorker(model, attention, 128, 128, config.vocab)
    worker.allocate_cache(2**32 // worker.page_bytes)  # past 2 GiB, AMD gets other instructions
    worker.rehearse(tuning.distinct_sizes, tuning.distinct_sizes)
    ops.draft_from_history(worker.rows, *worker.picker.picks[:2])
    ops.norm_add(worker.hidden, model.norm, worker.hidden, model.norm)


def launch_products(layout, ops, dtype, width=4096):
    """One quantised matrix, in every way that the table has for it."""
    order = torch.arange(width, dtype=torch.int32) if layout == "gptq" else None
    linear = Linear(blank(width, width, dtype, LAYOUTS[layout], order))
    for tokens in ops.products.tuning.distinct_sizes:
        x = blank(tokens, width, dtype)
        ops.project_gated(x, Norm(x[0], 1e-5), linear)
    if order is not None:  # in no AMD table, but `redshard tune` tries it
        split = ops.products.choose(16, linear)._replace(splits=2)
        ops.products.fused(split, x[:16], None, linear, x, THEN="add")


def launch_packed(ops, dtype, width=4096):
    """With every entry of the table, and with a tile that has no slices."""
    weight, words = blank(width, width, dtype), blank(width, width * 3 // 8, torch.int32)
    ops.products.copies[weight] = Packed(width, words, words[0].float(), words)
    for how in (*ops.products.tuning.packed, Product(16, 0, 32, 256, 2, 1, packed=True)):
        x = blank(how.tokens, width, dtype)
        norm = Norm(x[0], 1e-5) if how.tokens == 1 else None
        ops.products.fused(how, x, norm, Linear(weight), x, THEN="silu")


def launch_experts(scheme, ops, dtype, width=2880):
    """A mixture as wide as gpt-oss's, with every tile that the table has for it."""

    def linear(rows, scheme):
        return Linear(blank(rows, width, dtype, scheme), torch.empty(rows, dtype=dtype))

    stacked = linear(32 * 2 * width, scheme), linear(32 * width, scheme)
    mixture = Mixture(linear(32, None), *stacked, 4, True, "clamped")
    for tokens in (1, 2, 256, 2048):
        x = blank(tokens, width, dtype)
        ops.experts.add(*ops.experts.gated(x, Norm(x[0], 1e-5), mixture), mixture, x)


def launch_adapters(ops, dtype, hidden=3584, mlp=18944):
    empty = partial(torch.empty, dtype=dtype)
    bank = Bank(empty(2, 2, 32, hidden), empty(2, 32, 2 * mlp), (mlp, mlp))
    for tokens in [1, *(cut.tokens + 1 for cut in CUTS[:-1])]:
        tiles = Tiles(empty(1, 1, dtype=torch.int32))
        operands = empty(tokens, hidden), bank, tiles, empty(tokens, 2 * mlp)
        TritonLora(ops).add(*operands)
        TritonLora(ops).gated(*operands, "silu")


CASES = {
    **{shape: partial(launch_model, shape) for shape in SHAPES},
    **{layout: partial(launch_products, layout) for layout in LAYOUTS},
    "experts": partial(launch_experts, None),
    "mxfp4-experts": partial(launch_experts, LAYOUTS["mxfp4"]),
    "packed": launch_packed,
    "adapters": launch_adapters,
}


def main(architecture, *models):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[architecture],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    for model in models:
        case, dtype = model.split(":")
        ops = TritonOps(tuning_for(architecture), Launcher())
        with ops.launch.compile_only() as kernels, NoVendorProducts():
            CASES[case](ops, getattr(torch, dtype))
        for kernel in kernels:
            usage = dict(re.findall(r"\.(vgpr_\w+): +(\d+)", kernel.asm.get("amdgcn", "")))
            row = {"model": model, "kernel": kernel.name, "lds": kernel.metadata.shared}
            print(json.dumps(row | {key: int(value) for key, value in usage.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
