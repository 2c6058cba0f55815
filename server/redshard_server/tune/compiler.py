"""Compiles candidates into Triton's cache on disk, in other processes.

Threads would queue for the interpreter, could not be stopped at the deadline, and would take the
engine with them if a candidate crashed the compiler.
"""

import importlib
import json
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil
import triton
from triton.compiler import ASTSource

_MOST_PROCESSES = 16
_PROCESS_BYTES = 1 << 30
_LONGEST_SECONDS = 120
_CGROUP = Path("/sys/fs/cgroup")


class Order(NamedTuple):
    module: str
    name: str
    digest: str
    """Of the kernel's code. Triton's own depends on the order in which kernels were first used."""
    source: tuple[Any, Any, Any]
    """The signature, the constants and the attributes."""
    target: Any
    options: dict[str, Any]


def affordable_processes() -> int:
    """A container sees all of the host's cores and memory, whatever its limits."""
    cores, free = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(1, min(_MOST_PROCESSES, cores, free // _PROCESS_BYTES))


class Compilers:
    def __init__(self, processes: int) -> None:
        self.slots = processes + 1  # one more is being timed
        self._threads = ThreadPoolExecutor(processes)
        self._children = [_Child() for _ in range(processes)]
        self._idle: SimpleQueue[_Child] = SimpleQueue()
        for child in self._children:
            self._idle.put(child)

    def submit(self, launch: Callable[[], object]) -> Future[None]:
        settled: Future[None] = Future()
        try:
            if orders := _missing_kernels(launch):
                return self._threads.submit(self._compile, orders)
            settled.set_result(None)
        except Exception as error:
            settled.set_exception(error)
        return settled

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.process.kill()
        self._threads.shutdown()
        for child in self._children:
            child.end()

    def _compile(self, orders: list[Order]) -> None:
        child = self._idle.get()
        try:
            child.compile(orders)
        finally:
            self._idle.put(child)


class _Child:
    def __init__(self) -> None:
        self._spawn()

    def compile(self, orders: list[Order]) -> None:
        if self._connection.closed:
            self._spawn()
        try:
            self._connection.send(orders)
            if not self._connection.poll(_LONGEST_SECONDS):
                raise TimeoutError("the compiler is stuck")
            failure = self._connection.recv()
        except (OSError, EOFError):
            self.end()
            raise
        if failure:
            raise RuntimeError(failure)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())


def _missing_kernels(launch: Callable[[], object]) -> list[Order]:
    """Runs `launch`, in which a kernel that has yet to be compiled is noted and skipped."""
    orders = {}

    def note(key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        orders[fn.name, key] = Order(
            fn.module,
            fn.name,
            fn.jit_function.cache_key,
            (compile["signature"], compile["constants"], compile["configs"][0]),
            triton.runtime.driver.active.get_current_target(),
            {name: tuple(v) if isinstance(v, list) else v for name, v in options.items()},
        )
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        launch()
    return list(orders.values())


def _serve(connection: Connection) -> None:
    while True:
        orders, failure = connection.recv(), None
        try:
            for module, name, digest, source, target, options in orders:
                kernel = getattr(importlib.import_module(module), name)
                kernel.hash = digest
                triton.compile(ASTSource(kernel, *source), target, options)
        except Exception as error:
            failure = repr(error)
        connection.send(failure)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
