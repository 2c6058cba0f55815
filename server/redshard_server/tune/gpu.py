"""What the tuner needs to know of a real GPU."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import triton

import redshard_kernels
from redshard_kernels.tables import HOPPER, tuning_for
from redshard_server.tune.compiler import Compilers, affordable_processes
from redshard_server.tune.gemms import use_gemms
from redshard_server.tune.rig import Rig
from redshard_server.tune.store import Store, cache_folder
from redshard_server.tune.timer import gpu_timer
from redshard_server.tune.tuner import Tuner
from redshard_server.worker.attention_setup import AttentionSetup
from redshard_server.worker.device import architecture


def gpu_tuner(attention: AttentionSetup) -> Tuner:
    store = Store(cache_folder(), identity(attention.device))
    use_gemms(store.results)
    name, rig = architecture(attention.device), partial(_rig, attention)
    return Tuner(store, tuning_for(name), has_measured_table(name), attention, rig)


def has_measured_table(architecture: str) -> bool:
    return tuning_for(architecture) is HOPPER


def identity(device: torch.device) -> dict[str, str]:
    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu": f"{gpu.name}, {architecture(device)}, {gpu.multi_processor_count} processors",
        "torch": str(torch.__version__),
        "runtime": str(torch.version.hip or torch.version.cuda),
        "triton": triton.__version__,
        "flash-attn": "".join(found.version for found in metadata.distributions(name="flash-attn")),
        "kernels": source_digest(Path(redshard_kernels.__file__).parent),
    }


def source_digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


@contextmanager
def _rig(attention: AttentionSetup) -> Iterator[Rig]:
    device = attention.device
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index)[
        "max_shared_mem"
    ]
    with closing(Compilers(affordable_processes())) as compiler, gpu_timer(device) as timer:
        yield Rig(attention.dtype, device, attention.processors, shared, timer, compiler)
