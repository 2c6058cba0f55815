from queue import Empty, Queue
from types import SimpleNamespace

import pytest

from redshard_server.parallel import deadline


def test_a_small_step_has_seconds_and_a_large_one_the_whole_timeout(monkeypatch):
    clock, looks, causes = SimpleNamespace(now=0), Queue(), Queue()

    def sleep(_):
        looks.task_done()
        clock.now += looks.get()

    def wait(seconds):
        looks.put(seconds)
        looks.join()

    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    looks.put(0), looks.get()
    watched = deadline.Deadline(120, 8192, lambda cause: (causes.put(cause), looks.task_done()))
    wait(999)
    watched.begin(8192)
    wait(119)
    watched.end()
    watched.begin(32)
    wait(10)
    with pytest.raises(Empty):
        causes.get_nowait()
    wait(1)
    assert causes.get_nowait() == "the ranks have not finished a step in 10 s"
