"""Whether torch can use the machine's GPUs, and if not, why. `redshard serve` asks this too."""

import re
from collections.abc import Iterator

from redshard_server.doctor.facts import DRIVER_NODES, Finding, Gpu, Status, System, Torch
from redshard_server.doctor.pci import Vendor
from redshard_server.doctor.system import VISIBILITY

COMPILED_FOR = ("gfx90a", "gfx942", "gfx1100", "gfx1151")
"""The AMD architectures that the tests compile every kernel for."""
_TOO_OLD = re.compile(r"gfx([678]\w\w|90[0249c])")
_PLATFORMS: dict[Vendor | None, str] = {"AMD": "ROCm", "NVIDIA": "CUDA", None: "CPU"}
_PASS_AMD = "give the container --device /dev/kfd --device /dev/dri, or the pod amd.com/gpu"


def why_no_gpu(system: System, torch: Torch, required: bool) -> list[Finding]:
    """For a torch that sees none. An error means that the CPU must not be used in its place."""
    found = [
        v for v, node in DRIVER_NODES.items() if node in system.nodes or v in system.pci_vendors
    ]
    if not found:
        status: Status = "error" if required else "warning" if torch.vendor else "ok"
        remedy = "If this machine has one, load its driver and pass it into the container or job."
        summary = f"no GPU was found for {_build(torch)}"
        return [Finding("gpu", status, summary, "" if status == "ok" else remedy)]
    # The other vendor's GPU is often only the processor's own graphics.
    vendor = max(found, key=lambda v: (v == torch.vendor, DRIVER_NODES[v] in system.nodes, v))
    # A card with neither a driver nor a torch for it may be there only to drive a display.
    meant = required or vendor == torch.vendor or DRIVER_NODES[vendor] in system.nodes
    causes = list(_causes(system, torch, vendor)) or [_unexplained(torch, vendor)]
    return [Finding("gpu", "error" if meant else "warning", *cause) for cause in causes]


def judge_gpu(index: int, gpu: Gpu, torch: Torch) -> Finding:
    """For a GPU that torch sees. The server runs on the first, so only that one can be an error."""
    bad: Status = "warning" if index else "error"
    architecture, size = gpu.architecture, gpu.memory_bytes / 2**30
    what = f"GPU {index} is {gpu.name} ({architecture}, {size:.0f} GiB, {gpu.processors} units)"
    if _TOO_OLD.fullmatch(architecture):
        return Finding("gpu", bad, *_too_old(what))
    if torch.vendor == "AMD" and not _has_code_for(architecture, torch.architectures):
        return Finding(
            "gpu",
            bad,
            f"{what}, but {_build(torch)} holds code only for {', '.join(torch.architectures)}",
            f"Install a torch that lists {architecture}, or build one with "
            f"PYTORCH_ROCM_ARCH={architecture}. {VISIBILITY[1]} chooses another GPU.",
        )
    if torch.vendor == "AMD" and architecture not in COMPILED_FOR:
        summary = f"{what}, for which our kernels are untested"
        return Finding("gpu", "warning", summary, "Rely on it only if the kernel checks pass.")
    return Finding("gpu", "ok", what)


def _has_code_for(architecture: str, built: list[str]) -> bool:
    """Generic code serves a whole family, and is given the benefit of the doubt."""
    names = {name.partition(":")[0] for name in built}
    generic = any(name.endswith(("generic", "spirv")) for name in names)
    return not names or generic or architecture in names


def _build(torch: Torch) -> str:
    return f"torch {torch.version} (a {_PLATFORMS[torch.vendor]} build)"


def _too_old(what: str) -> tuple[str, str]:
    return (
        f"{what}, which is unsupported: Triton cannot compile for it",
        f"Use a newer card ({', '.join(COMPILED_FOR)}); {VISIBILITY[1]} chooses among several.",
    )


def _causes(system: System, torch: Torch, vendor: Vendor) -> Iterator[tuple[str, str]]:
    """Each is a summary and its remedy."""
    cards = [gpu.architecture or "" for gpu in system.kfd_gpus if vendor == "AMD"]
    if cards and all(map(_TOO_OLD.fullmatch, cards)):
        yield _too_old(f"the AMD GPU is {cards[0]}")
        return  # No other remedy would help.
    if torch.vendor != vendor:
        yield (
            f"this machine has an {vendor} GPU, which {_build(torch)} cannot use",
            f"Install the {_PLATFORMS[vendor]} build: delete .venv and run "
            f"`make env TORCH={_PLATFORMS[vendor].lower()}`, or see docs/install.md.",
        )
    if DRIVER_NODES[vendor] not in system.nodes:
        yield _missing_driver(system, vendor)
    elif vendor == "AMD":
        yield from _amd_access(system)
    for name in VISIBILITY if vendor == "AMD" else VISIBILITY[-1:]:
        value = system.variables.get(name)
        if value is not None and value.partition(",")[0] != "0":
            yield (
                f"{name}={value!r} may hide every GPU",
                "Unset it, or count from 0 among the GPUs that this container or job was given.",
            )


def _missing_driver(system: System, vendor: Vendor) -> tuple[str, str]:
    if vendor == "NVIDIA":
        remedy = "Load NVIDIA's driver, and give the container --gpus all."
    elif system.kfd_loaded:
        remedy = f"The driver is loaded, so {_PASS_AMD}."
    else:
        remedy = "Install the amdgpu driver on the host, and run `sudo modprobe amdgpu`."
    return f"there is an {vendor} GPU on the bus, but no {DRIVER_NODES[vendor]}", remedy


def _amd_access(system: System) -> Iterator[tuple[str, str]]:
    """ROCm skips a GPU whose render node is absent or gives EPERM, and fails on any other error."""
    renders = [gpu.render_node for gpu in system.kfd_gpus]
    nodes = {name: system.nodes[name] for name in ("/dev/kfd", *renders) if name in system.nodes}
    if denied := {name: node.group for name, node in nodes.items() if node.error == "EACCES"}:
        groups = sorted({str(group) for group in denied.values()})
        yield (
            f"this user may not open {', '.join(denied)}",
            "Run `sudo usermod -aG render,video $USER` and log in again. Give a container the "
            f"host's groups by number: --group-add {' --group-add '.join(groups)}.",
        )
    if nodes["/dev/kfd"].error == "EPERM":
        yield "a cgroup forbids /dev/kfd", f"Ask for a GPU in the job, or {_PASS_AMD}."
    elif not any(name in nodes and nodes[name].error != "EPERM" for name in renders):
        yield (
            "/dev/kfd is here, but no GPU's node in /dev/dri is open to this process",
            f"Ask for a GPU in the job, or {_PASS_AMD}. On a host, see `sudo dmesg | grep kfd`.",
        )
    for name, node in nodes.items():
        if node.error not in (None, "EACCES", "EPERM"):
            yield f"opening {name} fails with {node.error}", "See `sudo dmesg | grep amdgpu`."


def _unexplained(torch: Torch, vendor: Vendor) -> tuple[str, str]:
    tool = "rocminfo" if vendor == "AMD" else "nvidia-smi"
    return (
        f"the {vendor} driver is here, but {_build(torch)} sees no GPU",
        f"Check that `{tool}` lists the GPU, and that the driver supports "
        f"{_PLATFORMS[vendor]} {torch.runtime}.",
    )
