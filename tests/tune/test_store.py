import math
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from redshard_server.tune.store import Faulted, Store, cache_folder

CARD = {"gpu": "MI210", "torch": "2.13"}


def nothing():
    pass


def test_results_of_different_models_add_up_for_one_identity(tmp_path):
    first, second = Store(tmp_path, CARD), Store(tmp_path, CARD)
    first.add({("a", 1): (16, 4), ("b", 1): None})
    second.add({("a", 2): 7})
    assert Store(tmp_path, CARD).results == {("a", 1): [16, 4], ("b", 1): None, ("a", 2): 7}
    assert Store(tmp_path, CARD | {"torch": "2.14"}).results == {}


def test_writers_at_once_lose_nothing_and_readers_see_whole_files(tmp_path, caplog):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: Store(tmp_path, CARD).add({("a", n): n}), range(24)))
    assert Store(tmp_path, CARD).results == {("a", n): n for n in range(24)}
    assert not caplog.records


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff" * len(data),
        lambda data: b"[]",
        lambda data: data.replace(b"[1600,4]", b"[1601,4]"),
    ],
)
def test_a_damaged_file_is_rebuilt_with_one_line(tmp_path, caplog, damage):
    (store := Store(tmp_path, CARD)).add({("a",): (1600, 4)})
    store.path.write_bytes(damage(store.path.read_bytes()))
    store = Store(tmp_path, CARD)
    assert store.results == {}
    with store.claim("work", math.inf, nothing):
        assert store.add({("b",): 1}) is None
    assert Store(tmp_path, CARD).results == {("b",): 1}
    assert ["damaged" in message for message in caplog.messages] == [True]


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    store = Store(tmp_path / "cache", CARD)
    with store.claim("work", math.inf, nothing) as (watch, _):
        shutil.rmtree(tmp_path / "cache")
        with watch("trial"):
            assert store.add({("a",): 1}) is None
    assert Store(tmp_path / "cache", CARD).results == {("a",): 1}


def test_the_same_work_is_done_once_and_other_work_does_not_wait(tmp_path):
    holding, finish = threading.Event(), threading.Event()

    def hold():
        with (store := Store(tmp_path, CARD)).claim("work", math.inf, nothing):
            holding.set()
            finish.wait()
            store.add({("a",): 1})

    threading.Thread(target=hold, daemon=True).start()
    holding.wait()
    store = Store(tmp_path, CARD)
    with store.claim("other", math.inf, nothing) as (_, waited):
        assert not waited
    with store.claim("work", time.monotonic() + 0.05, nothing) as (_, waited):
        assert waited
        assert store.results == {}
    threading.Timer(0.2, finish.set).start()
    with store.claim("work", math.inf, nothing):
        assert store.results == {("a",): 1}


def test_a_trial_that_faults_the_gpu_is_left_out_from_then_on(tmp_path, caplog):
    faulted = False

    def settle():
        if faulted:
            raise RuntimeError("an illegal memory access")

    with Store(tmp_path, CARD).claim("work", math.inf, settle) as (watch, _):
        with pytest.raises(ValueError), watch("too large"):
            raise ValueError
        with pytest.raises(RuntimeError), watch("guilty"):
            faulted = True
        with pytest.raises(RuntimeError), watch("innocent"):
            pass
    for _ in range(2):
        with Store(tmp_path, CARD).claim("work", math.inf, nothing) as (watch, _):
            with pytest.raises(Faulted), watch("guilty"):
                pass
            with watch("too large"), watch("innocent"):
                pass
    assert ["guilty" in message for message in caplog.messages] == [True]


def test_the_folder_follows_the_home(monkeypatch):
    monkeypatch.setenv("HOME", "/data")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert str(cache_folder()) == "/data/.cache/redshard"
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert str(cache_folder()) == "/scratch/redshard"
