"""The device checks, given things that are wrong."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from redshard_server.doctor import collectives
from redshard_server.doctor.bandwidth import peak_bandwidth
from redshard_server.doctor.facts import Gpu
from redshard_server.worker.device import describe_torch
from tests.kernels.test_attention import flash_attn  # noqa: F401

kernels = pytest.importorskip("redshard_server.doctor.kernels")
GPU = next(iter(describe_torch().gpus), None)


def test_a_wrong_kernel_is_an_error(monkeypatch):
    monkeypatch.setattr(kernels.TritonOps, "rms_norm", lambda _, x, norm: x)
    assert kernels.check_kernel("norm", GPU, "float16").status == "error"


def test_flash_attn_is_compared_where_it_is_installed(flash_attn, monkeypatch):  # noqa: F811
    monkeypatch.setattr(kernels, "_HEADS", kernels.Heads(2, 1, 16))
    assert kernels.check_flash(GPU, "float16").status == "ok" and len(flash_attn.calls) == 2
    flash_attn.flash_attn_varlen_func = lambda q, *_, **__: q
    assert kernels.check_flash(GPU, "float16").status == "error"
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert kernels.check_flash(GPU, "float16").status == "skipped"


def mock_graphs(replays):
    class Graphs:
        capturing, captured = nullcontext, False

        def run(self, key, function):
            if replays or not self.captured:
                function()
            self.captured = True

    return Graphs


@pytest.mark.parametrize(("replays", "status"), [(True, "ok"), (False, "error")])
def test_a_graph_that_replays_nothing_is_an_error(monkeypatch, replays, status):
    monkeypatch.setattr(kernels, "Graphs", mock_graphs(replays))
    assert kernels.check_graphs(GPU, "float16").status == status


@pytest.fixture
def lone_rank(tmp_path):
    with patch.dict(os.environ):
        yield partial(collectives._rank, 0, 1, "gloo", f"file://{tmp_path}/store")
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("all_reduce", lambda total: total[-1].add_(1), "wrong sum"),
        ("all_gather", lambda parts, _: parts[0].fill_(torch.nan), "wrong parts"),
        ("broadcast", lambda copy, _: copy.zero_(), "wrong copy"),
    ],
)
def test_a_wrong_collective_raises(monkeypatch, lone_rank, name, fault, message):
    monkeypatch.setattr(dist, name, fault)
    with pytest.raises(ValueError, match=message):
        lone_rank(collectives._plain)


@pytest.mark.parametrize("replays", [True, False])
def test_a_captured_collective_has_to_replay(monkeypatch, lone_rank, replays):
    monkeypatch.setattr(collectives, "Graphs", mock_graphs(replays))
    with nullcontext() if replays else pytest.raises(ValueError, match="wrong sum"):
        lone_rank(collectives._captured)


def test_an_unmeasured_gpu_needs_a_cache_that_can_be_written(monkeypatch, tmp_path):
    from redshard_server.doctor import tuning

    def status(architecture, auto_tune=True):
        return tuning.check_tuning(Gpu("", architecture, 0, 0), auto_tune).status

    monkeypatch.setattr(tuning, "identity", lambda _: {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert status("gfx90a") == "ok"
    (tmp_path / "redshard").touch()
    assert [status("gfx90a"), status("gfx90a", False), status("sm_90")] == ["error", "ok", "ok"]


@pytest.mark.parametrize(
    ("name", "architecture", "peak"),
    [
        ("AMD Radeon Graphics", "gfx90a", 1600),
        ("AMD Instinct MI300X", "gfx942", 5300),
        ("AMD Instinct MI300A", "gfx942", None),
        ("Radeon RX 7900 XT", "gfx1100", 800),
        ("Radeon RX 7900 XTX", "gfx1100", 960),
        ("NVIDIA H100 80GB HBM3", "sm_90", 3350),
        ("NVIDIA H100 PCIe", "sm_90", None),
    ],
)
def test_the_peak_bandwidth_is_never_a_guess(name, architecture, peak):
    assert peak_bandwidth(Gpu(name, architecture, 0, 0)) == peak
