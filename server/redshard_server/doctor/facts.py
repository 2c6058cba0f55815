"""What is known of the machine and of torch, and the form of a conclusion from that."""

from typing import Literal

from msgspec import Struct

from redshard_server.doctor.pci import Vendor

Status = Literal["ok", "skipped", "warning", "error"]

DRIVER_NODES: dict[Vendor, str] = {"AMD": "/dev/kfd", "NVIDIA": "/dev/nvidiactl"}


class Node(Struct, frozen=True):
    """A device file that exists."""

    group: int
    error: str | None
    """Why it does not open for reading and writing, as errno names it."""


class KfdGpu(Struct, frozen=True):
    """An AMD GPU as the kernel lists it, whether or not torch can use it."""

    architecture: str | None
    render_node: str


class System(Struct, frozen=True, kw_only=True):
    versions: dict[str, str]
    variables: dict[str, str]
    pci_vendors: list[Vendor]
    """One for each GPU on the bus."""
    kfd_loaded: bool
    kfd_gpus: list[KfdGpu]
    nodes: dict[str, Node]
    shm_free_bytes: int
    iommu_translates: bool
    numa_balancing: bool
    compiler: bool
    python_headers: bool
    kernel_cache_writable: bool


class Gpu(Struct, frozen=True):
    name: str
    architecture: str
    memory_bytes: int
    processors: int


class Torch(Struct, frozen=True, kw_only=True):
    version: str
    vendor: Vendor | None
    """Whose GPUs it was built for."""
    runtime: str | None
    """The version of HIP or CUDA."""
    architectures: list[str]
    gpus: list[Gpu]


class Finding(Struct, frozen=True, omit_defaults=True):
    topic: str
    status: Status
    summary: str
    remedy: str = ""
    figures: dict[str, float] = {}
