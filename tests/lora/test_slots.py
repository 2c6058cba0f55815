"""The scheduler's lending of slots, over a worker that only checks what they hold."""

import random
import threading

import pytest

from redshard_router.engine import adapters
from redshard_router.messages import Adapter, Request
from redshard_router.peft import Matrix, Module
from tests.engine.fake_worker import VOCAB, expected_output
from tests.engine.test_scheduler import Harness

MODULES = 5
HALF = Matrix("F16", (1, 1), bytearray(adapters.LOAD_BYTES // 2))


def modules_of(adapter):
    """Each is named after the adapter, and is as large as a short step takes."""
    return {f"{adapter.digest}{n}": Module(HALF, HALF, 1.0) for n in range(MODULES)}


class Slotted(Harness):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.held, self.loaded, self.sent, forward = {}, [], [], self.worker.forward

        def checked(plan):
            self.sent.append(sum(len(load.modules) for load in plan.loads))
            for load in plan.loads:
                if load.first:
                    self.held[load.slot] = []
                    self.loaded.append(next(iter(load.modules))[:-1])
                self.held[load.slot] += load.modules
            wanted = {s.row: s.request.adapter for s in self.scheduler.running}
            for row, slot in zip(plan.rows, plan.adapters or [-1] * len(plan.rows), strict=True):
                assert self.held.get(slot) == (wanted[row] and list(modules_of(wanted[row])))
            forward(plan)

        self.worker.forward = checked


@pytest.fixture(autouse=True)
def files(monkeypatch):
    """Reading "slow" waits for the event."""

    def read(adapter):
        if adapter.digest == "gone":
            raise FileNotFoundError("no such file")
        assert adapter.digest != "slow" or done.wait(60)
        return modules_of(adapter)

    done = threading.Event()
    monkeypatch.setattr(adapters, "_read_again", read)
    yield done
    done.set()


def request(index, digest, prompt=(1, 2, 3), max_tokens=4, **fields):
    adapter = digest and Adapter("same name", "", digest)
    return Request(index, list(prompt), max_tokens, adapter=adapter, **fields)


@pytest.mark.parametrize("seed", range(4))
def test_every_token_runs_with_its_own_adapter_through_aborts_and_preemptions(seed):
    rng, engine = random.Random(seed), Slotted(adapters=2, pages=24)
    for index in range(120):
        prompt = rng.choices(range(VOCAB), k=rng.randint(1, 20))
        digest = rng.choice([None, None, "a", "a", "b", "c", "gone"])
        engine.add(request(index, digest, prompt, rng.randint(1, 40), priority=rng.randrange(2)))
        if rng.random() < 0.1:
            engine.scheduler.abort(rng.randint(0, index))
        for _ in range(rng.randrange(4)):
            engine.step()
    engine.run()
    for index, asked in engine.requests.items():
        if engine.reasons[index] != "abort":
            gone = asked.adapter and asked.adapter.digest == "gone"
            assert engine.reasons[index] == ("error" if gone else "length")
            assert engine.output[index] == ([] if gone else expected_output(asked))
    assert engine.preemptions and len(engine.loaded) > 3


def test_prefixes_are_shared_only_by_equal_contents_and_salts():
    engine, prompt = Slotted(adapters=1), [1, 2, 3, 4] * 3 + [5]
    cases = [(None, ""), ("a", ""), ("b", ""), (None, "a:"), (None, "a"), ("a", "x"), ("a", "")]
    for index, (digest, salt) in enumerate(cases):
        engine.run(request(index, digest, prompt, cache_salt=salt))
    assert list(engine.cached.values()) == [0, 0, 0, 0, 0, 0, 12]


def test_the_least_recently_used_adapter_gives_way():
    engine = Slotted(adapters=2)
    for index, digest in enumerate("abacab"):
        engine.run(request(index, digest))
    assert engine.loaded == list("abcb")


def test_a_stream_of_requests_for_loaded_adapters_starves_nobody():
    engine = Slotted(adapters=2)
    engine.run(request(0, "a"), request(1, "b"))
    for index in range(2, 5000):
        engine.add(request(index, "c" if index == 8 else "ab"[index % 2]))
        engine.step()
        if 8 in engine.reasons:
            break
    assert engine.reasons[8] == "length"
    assert any(started > 8 for started in list(engine.cached)[: list(engine.cached).index(8)])


def test_an_adapter_arrives_at_once_on_an_idle_device_and_bit_by_bit_beside_streams():
    engine = Slotted(adapters=2)
    engine.run(request(0, "a"))
    assert engine.sent[0] == MODULES
    engine.add(request(1, None, max_tokens=60))
    engine.step()
    engine.sent.clear()
    engine.add(request(2, "b"))
    engine.step()
    engine.scheduler.adapters._reader.submit(int).result()
    engine.run()
    assert [count for count in engine.sent if count] == [1] * MODULES
    assert list(engine.reasons) == [0, 2, 1]


def test_a_slow_file_holds_up_nobody_else(files):
    engine = Slotted(adapters=2)
    engine.run(request(0, "a"))
    for index, digest in enumerate(["slow", None, "a"], 1):
        engine.add(request(index, digest))
    for _ in range(10):
        engine.step()
    assert engine.reasons.keys() == {0, 2, 3}
    files.set()
    engine.run()
    assert engine.reasons[1] == "length"
