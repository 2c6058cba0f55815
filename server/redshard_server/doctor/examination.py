"""The order of the checks, and the remedy for each that fails. This process imports no torch."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

from msgspec.structs import replace

from redshard_router.settings import Settings, StartupError
from redshard_server.doctor.facts import Finding, Gpu, Status, System, Torch
from redshard_server.doctor.gpus import judge_gpu, why_no_gpu
from redshard_server.doctor.host import host_findings
from redshard_server.doctor.isolation import Failure, Hang, Sandbox
from redshard_server.hub import resolve

KERNELS = (
    "inputs", "norm", "activation", "products", "quantised", "experts", "adapters", "rope",
    "attention", "delta", "sampling", "scoring",
)  # fmt: skip
_PACKAGES = ("redshard", "triton", "triton-rocm", "pytorch-triton-rocm", "flash-attn")
_MOST_HANGS = 2
"""One may be a kernel's fault. A device that is stuck would make each later check wait in vain."""
_SEND = "Send us the output of `redshard doctor --json`."
_IF_IT_FAILS: dict[str, tuple[Status, str]] = {
    "system": ("error", "The GPU's driver may be stuck: see `sudo dmesg`."),
    "torch": ("error", "Reinstall torch as docs/install.md says. If it hung, see `sudo dmesg`."),
    "bandwidth": ("error", "Torch itself fails here. Free the device, and check its driver."),
    "kernel": ("error", f"Use the Triton that came with this torch. {_SEND}"),
    "flash-attn": ("warning", f"Serve with --attention-backend triton. {_SEND}"),
    "graphs": ("error", f"Serve with --enforce-eager. {_SEND}"),
    "collectives": ("warning", "One GPU needs none. Run with NCCL_DEBUG=WARN to learn more."),
    "tuning": ("warning", "Set XDG_CACHE_HOME to a folder that this user may write."),
    "shard graphs": ("warning", f"Serve a sharded model with --enforce-eager. {_SEND}"),
    "model": ("error", "`redshard serve` starts the same way, and takes the same flags."),
}


class Examination:
    def __init__(self, settings: Settings, sandbox: Sandbox) -> None:
        """An empty `settings.model` leaves out the checks that need one."""
        self._settings, self._sandbox = settings, sandbox
        self._hangs = 0
        self.system: System | None = None
        self.torch: Torch | None = None

    def findings(self) -> Iterator[Finding]:
        self.system = yield from self._call("system", "doctor.system:read_system")
        self._sandbox.close()  # That opened /dev/kfd, and torch is to find it untouched.
        self.torch = yield from self._call("torch", "worker.device:describe_torch")
        if not (self.system and self.torch):
            return
        yield _versions(self.system, self.torch)

        gpus = [] if self._settings.device == "cpu" else self.torch.gpus
        if gpus:
            yield from (judge_gpu(index, gpu, self.torch) for index, gpu in enumerate(gpus))
            yield from host_findings(self.system, self.torch)
        elif self._settings.device != "cpu":
            causes = why_no_gpu(self.system, self.torch, required=self._settings.device == "cuda")
            yield from causes
            if any(cause.status == "error" for cause in causes):
                yield Finding("device checks", "skipped", "they need a GPU, or --device cpu")
                return

        gpu = gpus[0] if gpus else None
        bandwidth = yield from self._check("bandwidth", "bandwidth:check_bandwidth", gpu)
        if not bandwidth:
            yield Finding("device checks", "skipped", "the rest need torch to work on the device")
            return
        yield from self._kernels(gpu, self.system, self.torch)
        if gpu:
            yield from self._check("tuning", "tuning:check_tuning", gpu, self._settings.auto_tune)
        yield from self._collectives(len(gpus))
        yield from self._model(bandwidth)

    def _collectives(self, gpus: int) -> Iterator[Finding]:
        if gpus == 1:
            yield Finding("collectives", "skipped", "there is one GPU")
            return
        plain = yield from self._check("collectives", "collectives:check_collectives", gpus)
        if plain and gpus and not self._settings.enforce_eager:
            yield from self._check("shard graphs", "collectives:check_captured_collectives", gpus)

    def _kernels(self, gpu: Gpu | None, system: System, torch: Torch) -> Iterator[Finding]:
        asked, dtypes = self._settings.dtype, list[str]()
        if gpu:
            dtypes = ["bfloat16", "float16"] if asked == "auto" else [asked]
        elif system.variables.get("TRITON_INTERPRET") == "1":  # Its bfloat16 product is wrong.
            dtypes = ["float32" if asked == "float32" else "float16"]
        else:
            yield Finding("kernel", "skipped", "the CPU runs the twins themselves")
        for dtype in dtypes:
            for name in KERNELS:
                yield from self._check(
                    "kernel", "kernels:check_kernel", name, gpu, dtype, what=name
                )
        if gpu and torch.vendor == "AMD" and self._settings.attention_backend != "triton":
            for dtype in dtypes:
                yield from self._check("flash-attn", "kernels:check_flash", gpu, dtype)
        if gpu and not self._settings.enforce_eager:
            yield from self._check("graphs", "kernels:check_graphs", gpu, dtypes[0])
        else:
            yield Finding("graphs", "skipped", "the server would capture none")

    def _model(self, bandwidth: Finding) -> Iterator[Finding]:
        if not self._settings.model:
            yield Finding("model", "skipped", "name a MODEL for its memory plan and speed bound")
            return
        try:
            folder = resolve(self._settings)  # Here, since a download may take any time.
        except StartupError as error:
            yield Finding("model", "error", str(error), "Name a folder, or a hub id in reach.")
            return
        self._sandbox.close()  # The plan must start from a device that holds nothing of ours.
        arguments = (self._settings.without_secrets(), folder, bandwidth)
        found = yield from self._call("model", "doctor.model:check_model", *arguments)
        yield from found or ()

    def _check(
        self, topic: str, function: str, *arguments: object, what: str = ""
    ) -> Generator[Finding, None, Finding | None]:
        """A check says what it saw. Its topic, and how grave a failure is, are settled here."""
        found: Finding | None
        if found := (yield from self._call(topic, f"doctor.{function}", *arguments, what=what)):
            status, remedy = _IF_IT_FAILS[topic] if found.status == "error" else (found.status, "")
            yield replace(found, topic=topic, status=status, remedy=remedy)
        return found

    def _call(
        self, topic: str, function: str, *arguments: object, what: str = ""
    ) -> Generator[Finding, None, Any]:
        """Returns the function's result, or yields its failure and returns None."""
        if self._hangs >= _MOST_HANGS:
            yield Finding(topic, "skipped", f"{what or topic} was not tried, as the device hangs")
            return None
        try:
            return self._sandbox.call(f"redshard_server.{function}", *arguments)
        except Failure as failure:
            self._hangs += isinstance(failure, Hang)
            status, remedy = _IF_IT_FAILS[topic]
            yield Finding(topic, status, f"{what} {failure}".strip(), remedy)
            return None


def _versions(system: System, torch: Torch) -> Finding:
    versions = system.versions | {"torch": torch.version}
    if torch.runtime:
        versions["hip" if torch.vendor == "AMD" else "cuda"] = torch.runtime
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Finding("versions", "ok", ", ".join(map(" ".join, versions.items())))
