"""The one place where kernels are launched, and so where they can be compiled ahead instead."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton


class Launcher:
    def __init__(self) -> None:
        self._compiling: list[Any] | None = None

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options["enable_fp_fusion"] = True  # Triton 3.10 turns it off by default
        compiled = kernel.run(*args, grid=grid, warmup=self._compiling is not None, **options)
        if self._compiling is not None:
            self._compiling.append(compiled)

    @contextmanager
    def compile_only(self) -> Iterator[list[Any]]:
        """Launches inside only compile, on all cores. On exit the list holds their kernels."""
        kernels: list[Any] = []
        launched = self._compiling = []
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
                yield kernels
        finally:
            self._compiling = None
        ready = (k.result() if hasattr(k, "result") else k for k in launched)
        kernels += {id(kernel): kernel for kernel in ready}.values()


def load(kernels: list[Any]) -> None:
    """Builds the kernels' host stubs side by side. A first launch would build one at a time."""
    device = torch.cuda.current_device()  # a kernel is loaded on its thread's device
    with ThreadPoolExecutor(os.cpu_count(), "", torch.cuda.set_device, (device,)) as pool:
        list(pool.map(lambda kernel: kernel.run, kernels))
