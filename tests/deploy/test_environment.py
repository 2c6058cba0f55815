"""The Makefile's set-up picks the right torch and never replaces one."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from deploy import environment


def lay_out(root: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "build"),
    [
        ([], "cpu"),
        (["dev/dri/renderD128"], "cpu"),
        (["dev/kfd", "dev/dri/renderD128"], "rocm"),
        (["dev/nvidiactl"], "cuda"),
        (["proc/driver/nvidia/version"], "cuda"),
        (["usr/lib/wsl/lib/libcuda.so.1"], "cuda"),
        (["dev/kfd", "dev/nvidiactl"], "cuda"),
    ],
)
def test_the_driver_decides_the_build(tmp_path, files, build):
    assert environment.detect_build(lay_out(tmp_path, dict.fromkeys(files, ""))) == build


@pytest.mark.parametrize(
    ("vendor", "kind", "warns"),
    [
        pytest.param("0x1002", "0x038000", True, id="AMD display controller"),
        pytest.param("0x1002", "0x120000", True, id="AMD accelerator"),
        pytest.param("0x10de", "0x030200", True, id="NVIDIA 3D controller"),
        pytest.param("0x1002", "0x040300", False, id="AMD audio"),
        pytest.param("0x1a03", "0x030000", False, id="management console"),
    ],
)
def test_a_gpu_without_a_driver_is_reported(tmp_path, capsys, vendor, kind, warns):
    device = tmp_path / "sys/bus/pci/devices/0000:c1:00.0"
    lay_out(device, {"vendor": f"{vendor}\n", "class": f"{kind}\n"})
    assert environment.detect_build(tmp_path) == "cpu"
    assert (device.name in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("platform", "build", "mirrored", "arguments"),
    [
        ("linux", "cpu", True, "torch=={v}+cpu"),
        ("linux", "cpu", False, "torch=={v}+cpu --index-url {index}/cpu"),
        ("linux", "rocm", False, "torch=={v}+rocm7.2 --index-url {index}/rocm7.2"),
        ("linux", "cuda", True, "torch==={v}"),
        ("darwin", "cpu", False, "torch==={v}"),
    ],
)
def test_pip_is_asked_for_exactly_one_build(monkeypatch, platform, build, mirrored, arguments):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(environment, "pip_finds", lambda _: mirrored)
    expected = arguments.format(v=environment.TORCH_VERSION, index=environment.TORCH_INDEX)
    assert environment.torch_arguments(build) == expected.split()


def pretend_installed(monkeypatch, build: str) -> list[str]:
    """Fakes an environment that holds only pip and torch. Returns what pip gets asked for."""
    asked: list[str] = []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(environment, "find_spec", lambda name: name in ("pip", "torch"))
    monkeypatch.setattr(environment, "installed_build", lambda: build)
    monkeypatch.setattr(environment, "version", lambda _: f"2.11.0+{build}")
    monkeypatch.setattr(environment, "pip_install", lambda *arguments: asked.extend(arguments))
    return asked


@pytest.mark.parametrize(("installed", "wanted"), [("cpu", "rocm"), ("cuda", "rocm")])
def test_the_wrong_build_on_a_gpu_machine_is_refused(monkeypatch, installed, wanted):
    asked = pretend_installed(monkeypatch, installed)
    with pytest.raises(SystemExit, match=f"{installed} build of torch, not the {wanted}"):
        environment.install(wanted, dev=False)
    assert not asked


@pytest.mark.parametrize(
    ("installed", "wanted"), [("cpu", "cpu"), ("rocm", "rocm"), ("rocm", "cpu"), ("cuda", "cuda")]
)
def test_torch_is_kept_and_only_its_cpu_build_gets_triton(monkeypatch, installed, wanted):
    asked = pretend_installed(monkeypatch, installed)
    environment.install(wanted, dev=True)
    assert [name for name in asked if name.startswith("torch")] == [f"torch==2.11.0+{installed}"]
    assert (environment.TRITON_FOR_CPU in asked) == (installed == "cpu")


def test_it_starts_before_any_package_is_installed():
    command = [sys.executable, "-S", "deploy/environment.py", "--help"]
    said = subprocess.check_output(command, cwd=environment.PROJECT, env={"PYTHONPATH": "server"})
    assert b"--torch" in said


def test_a_signal_to_make_reaches_the_server(tmp_path):
    shutil.copy(environment.PROJECT / "Makefile", tmp_path)
    lay_out(tmp_path, {".venv/bin/redshard": "#!/bin/sh\necho $$; exec sleep 20"})
    (tmp_path / ".venv/bin/redshard").chmod(0o755)
    command = ["make", "--silent", "--old-file=env", "serve"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as make:
        server = psutil.Process(int(make.stdout.readline()))
        make.terminate()
    assert not server.is_running()


def test_an_old_python_is_refused_before_anything_is_made(tmp_path):
    shutil.copy(environment.PROJECT / "Makefile", tmp_path)
    lay_out(tmp_path, {"sitecustomize.py": "import sys; sys.version_info = (3, 10, 12)"})
    python = f"PYTHON=PYTHONPATH=. {sys.executable}"
    result = subprocess.run(["make", "env", python], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert "needs Python 3.11 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
