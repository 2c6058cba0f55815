"""benchmarks.sweep: its checkpoints load, its bounds are right, and a failed server costs a row."""

import sys
from dataclasses import replace

import pytest

from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep.bounds import Bound, Device
from benchmarks.sweep.cases import CASES, TINY, Case
from benchmarks.sweep.checkpoints import write_model
from redshard_router.messages import Request
from tests.bench.conftest import LLAMA_8B
from tests.models.common import Engine


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.flags])
def test_each_checkpoint_generates(name, tmp_path):
    case = replace(CASES[name], config=CASES[name].config | TINY)
    engine = Engine(write_model(case, tmp_path), max_num_seqs=1, max_num_batched_tokens=8)
    assert len(engine.run([Request(0, [1, 2, 3], 2)])[0]) == 2


def test_bytes_bound_a_small_batch_and_arithmetic_a_large_one():
    bound, weights = Bound(Case(LLAMA_8B), Device(1e12, 1e14)), 7.505e9
    assert bound.decode(3, 1000) == pytest.approx((2 * weights + 3000 * 131072) / 1e12, rel=1e-3)
    assert bound.decode(500, 0) == pytest.approx(500 * 2 * weights / 1e14, rel=1e-3)


def test_a_lone_token_reads_only_its_own_experts():
    bound = Bound(CASES["mixtral"], Device(1, 1e9))
    assert bound.decode(64, 0) - bound.decode(1, 0) == pytest.approx(2 * 6 * 3 * 4096 * 14336 * 2)


def test_the_sweep_goes_on_past_a_server_that_cannot_start(monkeypatch, capsys):
    monkeypatch.setitem(CASES, "bad", replace(CASES["awq"], flags=("--quantize", "fp8")))
    monkeypatch.setattr(sys, "argv", ["sweep", "bad", "gptq", "--tiny", "--loads", "3x9+5"])
    sweep.main()
    *failure, row = capsys.readouterr().out.splitlines()
    assert any("needs an unquantised checkpoint" in line for line in failure)
    assert row.split()[:2] == ["gptq", "3x9+5"]
