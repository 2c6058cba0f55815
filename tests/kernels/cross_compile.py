"""Compiles what a worker would launch on a GPU that is not here, and prints each kernel as JSON.

python -m tests.kernels.cross_compile gfx90a llama-8b:bfloat16 smollm:float32 gptq:float16
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised, Scheme
from redshard_kernels.tuning import tuning_for
from redshard_kernels.types import Heads, Norm
from redshard_server.models.config import ModelConfig
from redshard_server.models.llama import Llama
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights
from redshard_server.worker.shard import ShardWorker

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
    "qwen": {
        "vocab": 151936, "hidden": 3584, "mlp": 18944, "heads": Heads(28, 4, 128),
        "qkv_bias": True, "head_norms": True, "windows": (1024,),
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


def compile_products(architecture, layout, dtype):
    """One quantised matrix, with every kind of launch that the table has for it."""
    tuning, launcher = tuning_for(architecture), Launcher()
    ops, width = TritonOps(tuning, launcher), 4096
    order = torch.arange(width, dtype=torch.int32) if layout == "gptq" else None
    linear = Linear(Quantised.empty(LAYOUTS[layout], width, width, torch.device("cpu"), order))
    norm = Norm(torch.empty(width, dtype=dtype), 1e-5)
    with launcher.compile_only() as kernels, NoVendorProducts():
        for tokens in tuning.distinct_sizes:
            ops.project_gated(torch.empty(tokens, width, dtype=dtype), norm, linear)
    return kernels


def compile_model(architecture, shape, dtype):
    config, cpu = ModelConfig(**COMMON | SHAPES[shape]), torch.device("cpu")
    tuning, launcher = tuning_for(architecture), Launcher()
    model = Llama(config, Weights({}, dtype, cpu), TritonOps(tuning, launcher), Place())
    attention = TritonAttention(config.heads, dtype, 128, tuning, 104, launcher, cpu)
    worker = ShardWorker(model, attention, 128, 128, config.vocab)
    worker.allocate_cache(2**32 // worker.page_bytes)  # past 2 GiB, AMD gets other instructions
    with launcher.compile_only() as kernels, NoVendorProducts():
        worker.rehearse(tuning.distinct_sizes, tuning.distinct_sizes)
    return kernels


def main(architecture, *models):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[architecture],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    for model in models:
        shape, dtype = model.split(":")
        compile_all = compile_products if shape in LAYOUTS else compile_model
        for kernel in compile_all(architecture, shape, getattr(torch, dtype)):
            usage = dict(re.findall(r"\.(vgpr_\w+): +(\d+)", kernel.asm.get("amdgcn", "")))
            row = {"model": model, "kernel": kernel.name, "lds": kernel.metadata.shared}
            print(json.dumps(row | {key: int(value) for key, value in usage.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
