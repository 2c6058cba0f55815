"""Gathers facts from /sys, /dev, /proc and the environment, without torch."""

import errno
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from redshard_server.doctor.facts import DRIVER_NODES, KfdGpu, Node, System
from redshard_server.doctor.pci import gpus_on_bus

VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_VARIABLES = (
    *VISIBILITY,
    "FLASH_ATTENTION_TRITON_AMD_ENABLE",
    "HIP_FORCE_DEV_KERNARG",
    "HSA_NO_SCRATCH_RECLAIM",
    "HSA_OVERRIDE_GFX_VERSION",
    "HSA_XNACK",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TRITON_INTERPRET",
)
"""Listed one by one, since a report is made to be shared."""


def read_system(root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> System:
    topology, shm = root / "sys/devices/virtual/kfd/kfd/topology/nodes", root / "dev/shm"
    gpus = list(_kfd_gpus(topology))
    names = [*DRIVER_NODES.values(), *(gpu.render_node for gpu in gpus)]
    compilers = [environ["CC"]] if "CC" in environ else ["gcc", "clang"]
    cache = environ.get("TRITON_CACHE_DIR") or f"{environ.get('TRITON_HOME', '~')}/.triton/cache"
    return System(
        versions=_versions(root),
        variables={name: environ[name] for name in _VARIABLES if name in environ},
        pci_vendors=list(gpus_on_bus(root).values()),
        kfd_loaded=os.path.isdir(topology),
        kfd_gpus=gpus,
        nodes={name: node for name in names if (node := _node(root / name.lstrip("/")))},
        shm_free_bytes=shutil.disk_usage(shm).free if os.path.isdir(shm) else 0,
        iommu_translates=any(root.glob("sys/class/iommu/*"))
        and "iommu=pt" not in _read(root / "proc/cmdline"),
        numa_balancing=_read(root / "proc/sys/kernel/numa_balancing") == "1",
        compiler=any(shutil.which(name, path=environ.get("PATH")) for name in compilers),
        python_headers=os.path.exists(Path(sysconfig.get_path("include"), "Python.h")),
        kernel_cache_writable=can_create(Path(os.path.expanduser(cache)).absolute()),
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _versions(root: Path) -> dict[str, str]:
    versions = {
        "python": platform.python_version(),
        "kernel": platform.release(),
        "amdgpu": _read(root / "sys/module/amdgpu/version"),
        "nvidia": _read(root / "sys/module/nvidia/version"),
        "rocm": _read(root / "opt/rocm/.info/version"),
    }
    return {name: version for name, version in versions.items() if version}


def _kfd_gpus(topology: Path) -> Iterator[KfdGpu]:
    """A CPU's node has no SIMDs, and that of a GPU outside our cgroup cannot be read."""
    for folder in sorted(topology.glob("[0-9]*"), key=lambda folder: int(folder.name)):
        pairs = (line.partition(" ") for line in _read(folder / "properties").splitlines())
        values = {name: int(value) for name, _, value in pairs if value.isdigit()}
        if values.get("simd_count"):
            target = values.get("gfx_target_version", 0)  # 90010 is gfx90a. Old kernels lack it.
            name = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
            render_node = f"/dev/dri/renderD{values.get('drm_render_minor', 0)}"
            yield KfdGpu(name if target else None, render_node)


def _node(path: Path) -> Node | None:
    """Opens it as the runtime would: its mode alone does not show what a cgroup forbids."""
    if not os.path.exists(path):
        return None
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return Node(path.stat().st_gid, errno.errorcode[error.errno or errno.EIO])
    return Node(path.stat().st_gid, None)


def can_create(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
