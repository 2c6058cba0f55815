"""A real server for one case, from its checkpoint to its end."""

import asyncio
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp

from benchmarks.features import open_http
from benchmarks.sweep.cases import Case
from benchmarks.sweep.checkpoints import write_adapters, write_model


class Server:
    def __init__(self, name: str, case: Case, root: Path) -> None:
        self.name, self.case, self.folder = name, case, root / name
        self.folder.mkdir()
        self.process: subprocess.Popen[bytes] | None = None
        self.log = self.folder / "log"
        self.log.touch()

    async def start(self, flags: list[str]) -> None:
        model = await asyncio.to_thread(write_model, self.case, self.folder)
        flags = [*flags, *self.case.flags]
        if self.case.adapters:
            adapters = write_adapters(self.case, self.folder)
            flags += ["--lora-modules", *(f"{path.name}={path}" for path in adapters)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "redshard_server", "serve", model, f"--port={port}"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        async with open_http(self.url) as http:
            while self.process.poll() is None:
                try:
                    async with http.get("/health"):
                        return
                except aiohttp.ClientError:
                    await asyncio.sleep(0.5)
        raise RuntimeError(f"the server ended with status {self.process.returncode}")

    def report(self, error: BaseException) -> None:
        tail = self.log.read_text(errors="replace").splitlines()[-12:]
        print(f"{self.name} failed: {error!r}", *tail, sep="\n    ", flush=True)

    def stop(self) -> None:
        """Its engine dies with it."""
        if self.process:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
