"""Installs Redshard, and the torch build that fits the hardware, into the running environment.

The Makefile runs this before every target, so it returns at once when nothing has changed.
A torch that is already installed is never replaced.
"""

import argparse
import hashlib
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from redshard_server.doctor.pci import gpus_on_bus

PROJECT = Path(__file__).resolve().parents[1]
TORCH_VERSION = "2.13.0"
TORCH_TAGS = {"rocm": "rocm7.2", "cpu": "cpu"}
TORCH_INDEX = "https://download.pytorch.org/whl"
TRITON_FOR_CPU = "triton==3.9.0"

# NVIDIA comes first: /dev/kfd also exists where the AMD GPU is only the processor's own graphics.
DRIVER_FILES = {
    "cuda": ("dev/nvidiactl", "proc/driver/nvidia/version", "usr/lib/wsl/lib/libcuda.so.1"),
    "rocm": ("dev/kfd",),
}


def detect_build(root: Path = Path("/")) -> str:
    """Names the torch build for this machine, and warns of a GPU that it has to pass over."""
    for build, files in DRIVER_FILES.items():
        if any((root / file).exists() for file in files):
            return build
    if gpus := gpus_on_bus(root):
        print(
            f"Warning: setting up for the CPU. The {gpus[min(gpus)]} GPU at {min(gpus)} has no "
            "compute driver loaded, or is not passed into this container.",
            file=sys.stderr,
        )
    return "cpu"


def pip_install(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *arguments]).returncode:
        sys.exit(f"Could not install {' '.join(arguments)}. See docs/install.md.")


def pip_finds(requirement: str) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", requirement]
    return subprocess.run(command, capture_output=True).returncode == 0


def torch_arguments(build: str) -> list[str]:
    """What to ask pip for. Each form admits one build only, so pip cannot settle for another."""
    if build == "cuda" or (build == "cpu" and sys.platform != "linux"):
        # The untagged release is CUDA on Linux and CPU elsewhere. "==" would admit "+cpu" too.
        return [f"torch==={TORCH_VERSION}"]
    tag = TORCH_TAGS[build]
    requirement = f"torch=={TORCH_VERSION}+{tag}"
    # A mirror or wheel folder in pip's configuration wins: some sites reach nothing else.
    if pip_finds(requirement):
        return [requirement]
    return [requirement, "--index-url", f"{TORCH_INDEX}/{tag}"]


def installed_build() -> str:
    # In a process of its own, since this one started before torch was installed.
    code = "from torch import version as v; print('rocm' if v.hip else 'cuda' if v.cuda else 'cpu')"
    return subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], text=True).strip()


def install(build: str, dev: bool) -> None:
    if not find_spec("pip"):
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True)
    if not find_spec("torch"):
        print(f"Installing the {build} build of torch. TORCH=rocm, cuda or cpu overrides this.")
        pip_install(*torch_arguments(build))
    installed = installed_build()
    if build not in (installed, "cpu"):  # Every build runs on the CPU.
        sys.exit(
            f"{sys.prefix} holds the {installed} build of torch, not the {build} build. "
            f"Delete that folder to start afresh, or keep it with TORCH={installed}."
        )
    # Naming the installed torch makes pip report a conflict instead of swapping in another build.
    requirements = [f"torch=={version('torch')}", "-e", f"{PROJECT}[dev]" if dev else str(PROJECT)]
    # GPU builds bring their own Triton, which a second one would overwrite.
    if dev and installed == "cpu" and sys.platform == "linux" and not find_spec("triton"):
        requirements.append(TRITON_FOR_CPU)
    pip_install(*requirements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", choices=["auto", "rocm", "cuda", "cpu"], default="auto")
    parser.add_argument("--dev", action="store_true", help="add what the tests and linters need")
    options = parser.parse_args()
    build = detect_build() if options.torch == "auto" else options.torch

    inputs = f"{build} {PROJECT} ".encode() + (PROJECT / "pyproject.toml").read_bytes()
    digest = hashlib.sha256(inputs).hexdigest()
    stamp = Path(sys.prefix, "redshard-dev.stamp" if options.dev else "redshard.stamp")
    if not stamp.exists() or stamp.read_text() != digest:
        install(build, options.dev)
        stamp.write_text(digest)


if __name__ == "__main__":
    main()
