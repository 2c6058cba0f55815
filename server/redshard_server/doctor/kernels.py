"""Each kernel against its twin, and a captured graph against a plain launch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from redshard_kernels.attention.base import Attention
from redshard_kernels.attention.check import TOLERANCE, attention_error
from redshard_kernels.attention.flash import FlashAttention
from redshard_kernels.attention.select import choose_flash
from redshard_kernels.check import Comparison
from redshard_kernels.check_lora import lora_error
from redshard_kernels.check_packed import PackedComparison
from redshard_kernels.check_quantised import QuantisedComparison
from redshard_kernels.delta.check import delta_error
from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.lora import TritonLora
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Scheme
from redshard_kernels.tables import tuning_for
from redshard_kernels.tuning import Tuning
from redshard_kernels.types import Heads, Norm
from redshard_server.doctor.facts import Finding, Gpu
from redshard_server.worker.graphs import Graphs

_HEADS = Heads(8, 2, 128)
_WINDOWS = (0, 50)
_MXFP4 = Scheme("fp4", 32, torch.uint8)
_SCHEMES = (
    Scheme("int4", 128, torch.float16, torch.uint8),
    Scheme("int4", 32, torch.float32, torch.float32),
    Scheme("int8", 0, torch.float32),
    _MXFP4,
    Scheme("fp8", 128, torch.float32),
)


class _Bench:
    """The first GPU, or with none, Triton's interpreter with the MI200's launch configurations."""

    def __init__(self, gpu: Gpu | None, dtype: str) -> None:
        self.device, self.dtype = torch.device("cuda" if gpu else "cpu"), getattr(torch, dtype)
        self.tuning = tuning_for(gpu.architecture if gpu else "gfx90a")
        self.processors, self.launcher = gpu.processors if gpu else 8, Launcher()

    def ops(self, tuning: Tuning | None = None) -> TritonOps:
        return TritonOps(tuning or self.tuning, self.launcher)

    def compare(self, tuning: Tuning | None = None) -> Comparison:
        return Comparison(self.ops(tuning), self.dtype, self.device)

    def quantised_error(self) -> float:
        """In each height of tile, and expanded for the vendor's library."""
        counts = (1, 13, 100) if self.device.type == "cuda" else (1, 13)  # the interpreter is slow
        expanding = self.ops(replace(self.tuning, four_bits=(), eight_bits=()))
        return max(
            QuantisedComparison(ops, self.dtype, self.device, scheme).product_error(count)
            for scheme in _SCHEMES
            for ops, count in [*((self.ops(), n) for n in counts), (expanding, 3)]
        )

    def experts_error(self) -> float:
        """These counts reach every tile."""
        mxfp4 = QuantisedComparison(self.ops(), self.dtype, self.device, _MXFP4)
        return max(c.experts_error(n) for c in (self.compare(), mxfp4) for n in (1, 2, 21, 90))

    def products(self) -> Iterator[tuple[Comparison, int]]:
        """The vendor's library, then each of our launch configurations, with a count of tokens."""
        yield self.compare(replace(self.tuning, products=())), 19
        packed = self.tuning.packed if self.dtype != torch.float16 else ()
        for product in self.tuning.products + packed:
            only = (product._replace(least=0, least_inputs=0, even=False),)
            ops = self.ops(replace(self.tuning, products=only, packed=only))
            kind = PackedComparison if product.packed else Comparison
            yield kind(ops, self.dtype, self.device), max(1, product.tokens - 3)

    def attention(self) -> TritonAttention:
        how = (self.tuning, self.processors, self.launcher, self.device)
        return TritonAttention(_HEADS, self.dtype, 16, *how)

    def attention_error(self, backend: Attention, window: int, **how: Any) -> float:
        return attention_error(backend, _HEADS, self.dtype, self.device, window, **how)


_ERRORS: dict[str, Callable[[_Bench], float]] = {
    "inputs": lambda bench: max(bench.compare().inputs_error(), bench.compare().drafts_error()),
    "norm": lambda bench: bench.compare().norm_error(),
    "activation": lambda bench: bench.compare().activation_error(),
    "products": lambda bench: max(c.product_error(count) for c, count in bench.products()),
    "quantised": _Bench.quantised_error,
    "experts": _Bench.experts_error,
    "adapters": lambda bench: max(
        lora_error(TritonLora(bench.ops()), bench.dtype, bench.device, count) for count in (1, 100)
    ),
    "rope": lambda bench: max(
        c.qkv_error(count, norms) for c, count in bench.products() for norms in (False, True)
    ),
    "attention": lambda bench: max(
        bench.attention_error(bench.attention(), window, plain=not window, int8=int8)
        for window, int8 in zip((*_WINDOWS, 50), (False, False, True), strict=True)
    ),
    "delta": lambda bench: delta_error(bench.ops(), bench.dtype, bench.device),
    "sampling": lambda bench: bench.compare().sampling_error(),
    "scoring": lambda bench: bench.compare().scoring_error(),
}


def check_kernel(name: str, gpu: Gpu | None, dtype: str) -> Finding:
    bench = _Bench(gpu, dtype)
    if gpu:
        with bench.launcher.compile_only():  # on all cores
            _ERRORS[name](bench)
    return _judge(name, _ERRORS[name](bench), dtype, "its twin")


def check_flash(gpu: Gpu | None, dtype: str) -> Finding:
    bench = _Bench(gpu, dtype)
    varlen, reason = choose_flash("auto", True, _HEADS, bench.dtype, windows=False)
    if not varlen:
        return Finding("", "skipped", f"{reason}, so our kernel serves prompts")
    windows = choose_flash("auto", True, _HEADS, bench.dtype, windows=True).varlen
    backend = FlashAttention(_HEADS, varlen, bench.attention(), 4096)
    error = max(bench.attention_error(backend, window) for window in (_WINDOWS if windows else [0]))
    return _judge("flash", error, dtype, "its twin")


def check_graphs(gpu: Gpu | None, dtype: str) -> Finding:
    """A kernel of ours and the vendor's product, replayed on input that the capture never saw."""
    bench, graphs = _Bench(gpu, dtype), Graphs()
    ops = bench.ops(replace(bench.tuning, products=()))
    x, weight, out = torch.randn(3, 256, 256, device=bench.device).to(bench.dtype)

    def step() -> None:
        out.copy_(ops.project(x, Norm(weight[0], 1e-5), Linear(weight)))

    with graphs.capturing():
        graphs.run("step", step)
    x.normal_()
    graphs.run("step", step)
    replayed = out.float().clone()
    step()
    error = (replayed - out).abs().max() / out.abs().max()
    return _judge("a replay", float(error.nan_to_num(torch.inf)), dtype, "a plain launch")


def _judge(name: str, error: float, dtype: str, truth: str) -> Finding:
    limit = TOLERANCE[getattr(torch, dtype)]
    summary = f"{name} differs from {truth} by {error:.1e} in {dtype}; the limit is {limit:.0e}"
    return Finding("", "ok" if error <= limit else "error", summary, figures={"error": error})
