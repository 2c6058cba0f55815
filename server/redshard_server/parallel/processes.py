"""Starts followers, and keeps any process from outliving its parent."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

FOLLOWER_MODULE = "redshard_server.parallel.follower"
ENGINE_VARIABLES = {"HSA_NO_SCRATCH_RECLAIM": "1"}
"""RCCL can refuse to start without this, and ROCm reads it before the sharding is known."""
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def spawn(
    module: str,
    connection: socket.socket,
    *words: str,
    also: Sequence[int] = (),
    own_session: bool = False,
    **variables: str,
) -> subprocess.Popen[bytes]:
    """Runs `module` with the socket's descriptor as its first argument. It inherits `also`."""
    return subprocess.Popen(
        # -P keeps the current folder off its path.
        [sys.executable, "-P", "-m", module, str(connection.fileno()), *words],
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno(), *also],
        start_new_session=own_session,
        env={**ENGINE_VARIABLES, **os.environ, **variables},
    )


def spawn_follower(
    connection: socket.socket, *words: str, also: Sequence[int] = (), own_session: bool = False
) -> subprocess.Popen[bytes]:
    return spawn(
        FOLLOWER_MODULE, connection, *words, also=also, own_session=own_session, TQDM_DISABLE="1"
    )


def die_with_parent() -> None:
    """The kernel sees to it, so this holds for a process that is frozen or stuck."""
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Lets this process wait for its children's children."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
