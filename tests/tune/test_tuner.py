"""The whole pass over a small model."""

import logging
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("triton")

from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.gpu.products import TritonProducts
from redshard_kernels.quantised import Quantised, Scheme
from redshard_kernels.tables import MODEST
from redshard_kernels.tuning import Product, Shape
from redshard_server.tune import attention, tuner
from redshard_server.tune.calls import repeat
from redshard_server.tune.products import ProductContest
from redshard_server.tune.recording import record
from redshard_server.worker.attention_setup import AttentionSetup
from tests.models.common import VOCAB, random_model
from tests.tune.machine import Machine

QKV, GATE_UP, HEAD = (Shape("dense", outputs, 64) for outputs in (128, 192, VOCAB))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def machine(folder, monkeypatch):
    return Machine(folder, monkeypatch)


def test_a_first_start_measures_and_the_next_uses_the_results(machine, tmp_path):
    machine.disconnect()
    first = machine.start(tmp_path).tuning
    assert machine.timings > 50
    assert {first.product(n, shape).rows for n in (1, 9, 32) for shape in (QKV, GATE_UP)} == {32}
    assert first.product(1, HEAD) is None
    assert (HEAD, 32) not in first.measured  # there are only 16 rows
    assert [sweep.keys for sweep in first.sweeps(256)] == [32, 32]
    assert first.free_tokens == 1024

    assert machine.start(tmp_path, auto_tune=False).tuning == first
    assert machine.start(tmp_path).tuning == first
    assert machine.timings == 0

    machine.worker.step_tokens = 64
    more = machine.start(tmp_path).tuning
    assert {rung for _, rung in more.measured.keys() - first.measured.keys()} == {64}
    assert first.measured.items() <= more.measured.items()


@pytest.mark.parametrize("why", [{"auto_tune": False}, {"measured": True}])
def test_only_the_command_tunes_where_the_first_start_does_not(machine, tmp_path, why):
    machine.disconnect()
    assert machine.start(tmp_path, **why).tuning == MODEST
    assert not list(tmp_path.iterdir())
    assert machine.start(tmp_path, retune=True, **why).tuning.product(16, QKV).rows == 32


def test_a_pass_that_ran_out_of_time_is_not_repeated(machine, tmp_path, monkeypatch, caplog):
    machine.disconnect()
    search = tuner.Search
    monkeypatch.setattr(
        tuner, "Search", lambda *args: search(*args[:3], deadline=9, clock=lambda: machine.timings)
    )
    with caplog.at_level(logging.INFO):
        machine.start(tmp_path)
    assert "Saved the best of 9 trials" in caplog.text
    assert "Time ran out" in caplog.text
    machine.start(tmp_path)
    assert machine.timings == 0


def test_a_cache_that_cannot_be_written_costs_one_line(machine, tmp_path, caplog):
    machine.disconnect()
    (tmp_path / "file").touch()  # permissions would not stop root
    assert machine.start(tmp_path / "file").tuning.product(16, QKV).rows == 32
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert ["cannot be saved" in warning for warning in warnings] == [True]


def test_a_pass_that_fails_stops_the_command_but_not_a_server(machine, tmp_path, caplog):
    machine.disconnect()
    machine.patch.setattr(tuner, "free_tokens", Mock(side_effect=torch.OutOfMemoryError))
    assert machine.start(tmp_path).tuning.free_tokens == MODEST.free_tokens
    assert "OutOfMemoryError" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        machine.start(tmp_path, retune=True)


@pytest.mark.parametrize(("seconds", "faster"), [(0.5, "flash"), (0.99, "triton")])
def test_flash_has_to_be_clearly_faster(machine, tmp_path, monkeypatch, seconds, faster):
    machine.disconnect()
    monkeypatch.setattr(AttentionSetup, "flash", lambda _, w, rest: (w != "triton" and "it", "why"))
    monkeypatch.setattr(
        attention.Workload, "seconds", lambda _, b, *__, **___: {"it": seconds}.get(b, 1)
    )
    assert machine.start(tmp_path).backend == faster
    for wanted, chosen in (("auto", faster), ("flash", "flash"), ("triton", "triton")):
        backend = machine.setup.choose(wanted, faster, "ours")
        assert backend == {"flash": "it", "triton": "ours"}[chosen]


def test_a_product_that_differs_from_the_twin_is_not_timed(machine, monkeypatch):
    """These kernels really run. The flawed one leaves out the last token."""
    layers = record(machine.ops, lambda: machine.worker.rehearse([1], []), 32)
    assert [len(matrices.calls) for matrices in layers] == [2] * 4
    rig, fused = machine.rig._replace(timer=lambda work: 1.0), TritonProducts.fused
    contests = [ProductContest(rig, MODEST, matrices, 16, 1) for matrices in layers]
    tile = Product(tokens=16, least=0, rows=64, depth=32, warps=4, stages=1)
    assert [c.measure(each) for c in contests for each in (tile, None)] == [1.0] * 8

    def flawed(self, how, x, *rest, **then):
        fused(self, how, x[:-1], *rest, **then)

    monkeypatch.setattr(TritonProducts, "fused", flawed)
    assert [contest.measure(tile) for contest in contests] == [math.inf] * 4


@pytest.mark.parametrize("rung", [1, 16])
def test_experts_are_checked_and_use_what_was_measured(tmp_path, monkeypatch, rung):
    random_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    machine = Machine(tmp_path, monkeypatch)
    with monkeypatch.context() as machine.patch:
        machine.disconnect()
        layers = record(machine.ops, lambda: machine.worker.rehearse([1], []), 20)
        both = [matrices for matrices in layers if matrices.routed]
        assert [matrices.shape[1:] for matrices in both] == [(192, 64), (64, 96)]
        tuning = machine.start(tmp_path).tuning
        for matrices in both:
            machine.launched.clear()
            repeat(TritonOps(tuning, Launcher()), matrices.calls, matrices.operands(rung))
            assert [each for each in machine.launched if "N" in each][-1]["BLOCK_N"] == 32

    rig = machine.rig._replace(timer=lambda work: 1.0)
    contests = [ProductContest(rig, tuning, matrices, rung, 1) for matrices in both]
    assert [contest.measure(contest.starts[0]) for contest in contests] == [1.0] * 2
    monkeypatch.setattr("redshard_kernels.gpu.experts.cdiv", lambda a, b: 1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that unwritten memory is NaN
    try:
        assert [contest.measure(contest.starts[0]) for contest in contests] == [math.inf] * 2
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_sweep_that_differs_from_the_twin_is_not_timed(machine, monkeypatch):
    monkeypatch.setattr(Launcher, "__call__", lambda *_, **__: None)
    contest = attention.SweepContest(attention.Workload(machine.rig, machine.setup), MODEST, "wide")
    assert contest.measure(MODEST.wide) == math.inf
    assert machine.timings == 0


def test_a_lone_token_tries_quantised_weights_with_and_without_slices(machine):
    machine.disconnect()
    (dense, *_) = record(machine.ops, lambda: machine.worker.rehearse([1], []), 1)
    (call, *_), scheme = dense.calls, Scheme("int4", 64, torch.float16)
    weight = Quantised.empty(scheme, 4096, 4096, torch.device("meta"))
    matrices = replace(dense, calls=[call._replace(linear=call.linear._replace(weight=weight))])
    contest = ProductContest(machine.rig, MODEST, matrices, 1, 1)
    (sliced,) = (tile for tile in contest.neighbours(contest.starts[-1]) if tile.slices > 1)
    near = contest.neighbours(sliced)
    assert {(tile.warps, tile.slices) for tile in near} == {(2, 2), (4, 4), (8, 8), (4, 1)}
    assert {(tile.tokens, tile.splits) for tile in near} == {(1, 1)}


def test_guesses_and_their_neighbours_fit_the_lds(machine):
    machine.disconnect()
    rig = machine.rig._replace(processors=104, dtype=torch.bfloat16)
    (small, *_) = record(machine.ops, lambda: machine.worker.rehearse([1], []), 128)
    call = small.calls[0]
    large = call.linear._replace(weight=torch.empty(28672, 4096, dtype=rig.dtype, device="meta"))
    matrices = replace(small, calls=[call._replace(linear=large)])
    contest = ProductContest(rig, replace(MODEST, products=()), matrices, 64, 1)
    tiles = [near for start in contest.starts for near in contest.neighbours(start)]
    assert len(tiles) > 8
    assert max((t.rows + t.tokens) * t.depth * 2 * max(1, t.stages - 1) for t in tiles) <= 1 << 16
