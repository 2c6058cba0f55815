"""Which weights get a packed copy at start."""

import weakref

import pytest
import torch

pytest.importorskip("triton")

from redshard_router.settings import Settings
from redshard_server.worker import packing
from redshard_server.worker.memory import spare_room
from tests.models.common import VOCAB, random_model
from tests.tune.machine import Machine

PLENTY = 1 << 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = random_model("llama", hidden_size=512, num_hidden_layers=1)
    model.model.layers[0].self_attn.o_proj.weight.data[3, ::2] *= 1e-9
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def machine(folder, monkeypatch):
    machine = Machine(folder, monkeypatch, torch.bfloat16)
    machine.disconnect()
    monkeypatch.setattr(packing, "load", lambda kernels: None)
    monkeypatch.setattr(packing, "FEWEST_ROWS", 0)
    return machine


def packed_outputs(machine, cache, spare=PLENTY, gain=2, measured=False, **settings):
    """The sizes of the products that a step of one token then takes from packed weights."""

    def seconds(work, graph=True):
        plain = machine.seconds(work)
        packed = [each["N"] for each in machine.launched if each.get("CODE") == "packed"]
        return plain if not packed else 9 if packed[0] == VOCAB else 1 / gain

    machine.rig = machine.rig._replace(timer=seconds)
    machine.ops.products.copies = {}
    tuner = machine.start(cache, measured, **settings)
    packing.pack_weights(machine.ops, tuner, Settings(model="test", **settings), spare)
    machine.launched.clear()
    machine.worker.rehearse([1], [1])
    outputs = [each["N"] for each in machine.launched if each.get("CODE") == "packed"]
    assert len(outputs) == len(machine.ops.products.copies)
    return outputs


def test_only_copies_that_are_faster_are_kept(machine, tmp_path):
    """Of the rest, one matrix has too many exceptions, and one has rows too short."""
    assert packed_outputs(machine, tmp_path / "a", gain=0.5) == []
    assert packed_outputs(machine, tmp_path) == [1024, 192]
    assert packed_outputs(machine, tmp_path, auto_tune=False) == [1024, 192]
    assert machine.timings == 0


def test_copies_that_are_given_up_take_nothing_from_the_cache(machine, tmp_path, monkeypatch):
    made, pack = weakref.WeakValueDictionary(), packing.pack

    def watched(weight):
        if copy := pack(weight):
            made[id(weight)] = copy.words
        return copy

    monkeypatch.setattr(packing, "pack", watched)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: len(made))
    tuner = machine.start(tmp_path, False, auto_tune=False)
    settings = Settings(model="test", auto_tune=False)
    assert packing.pack_weights(machine.ops, tuner, settings, PLENTY) == 0


@pytest.mark.parametrize(
    ("case", "outputs"),
    [
        ({"auto_tune": False}, []),
        ({"measured": True}, [1024, 192, VOCAB]),
        ({"measured": True, "pack_weights": "off"}, []),
        ({"measured": True, "spare": 1 << 20}, []),
        ({"auto_tune": False, "spare": 0, "pack_weights": "on"}, [1024, 192, VOCAB]),
    ],
)
def test_the_default_needs_timings_and_spare_memory(machine, tmp_path, case, outputs):
    assert packed_outputs(machine, tmp_path, **case) == outputs


def test_a_matrix_of_few_rows_is_left_dense(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "FEWEST_ROWS", 1024)
    assert packed_outputs(machine, tmp_path, measured=True) == [1024]


def test_the_copies_leave_the_cache_what_it_must_hold(machine):
    worker, settings = machine.worker, Settings(model="test")
    context = 512 // 16 * worker.page_bytes
    assert spare_room(worker, settings, 100 * context) == 20 * context
    assert spare_room(worker, settings, context + 5) == 5
    asked = Settings(model="test", kv_cache_tokens=99 * 512)
    assert spare_room(worker, asked, 100 * context) == context
    worker.states = torch.empty(1, 1)
    assert spare_room(worker, asked, 100 * context) == context - 4 * (2 * worker.max_rows + 1)
