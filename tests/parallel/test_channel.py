import math
import socket
import time
from queue import SimpleQueue

import pytest

from redshard_router.messages import Failed
from redshard_router.wire import frame
from redshard_server.parallel.channel import Channel
from redshard_server.parallel.messages import StepMasks
from redshard_server.parallel.torchrun import Job


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda theirs: None, "has been silent for 1 seconds"),
        (lambda theirs: theirs.close(), "has exited"),
        (lambda theirs: theirs.sendall(frame(Failed("no memory"))), "failed: no memory"),
        (lambda theirs: theirs.sendall(b"\4\0\0\0junk"), "cannot be heard"),
    ],
)
def test_a_loss_is_reported_though_nobody_is_receiving(fault, report):
    (ours, theirs), reports = socket.socketpair(), SimpleQueue()
    fault(theirs)
    Channel(ours, reports.put, 1)
    assert reports.get(timeout=60).startswith(report)


def test_a_busy_end_is_not_lost_and_holds_up_no_sender():
    reports, large = [], StepMasks(1, bytes(8 << 20))
    ours, theirs = (Channel(end, reports.append, 3) for end in socket.socketpair())
    ours.send(frame(large))
    time.sleep(4)
    ours.patience = theirs.patience = math.inf
    assert theirs.receive() == large and not reports


def test_strangers_are_not_admitted_as_ranks():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        greetings = [b"redshard rank %6d\n" % rank for rank in (0, 7, 2, 1)]
        callers = [socket.create_connection(listener.getsockname()) for _ in range(5)]
        for caller, greeting in zip(callers, [b"GET / HTTP/1.1\r\n" * 2, *greetings], strict=True):
            caller.sendall(greeting)
        admitted = Job(0, 3, 0, 3, "", 0, listener).admit()
    assert [end.getpeername() for end in admitted] == [callers[at].getsockname() for at in (4, 3)]
