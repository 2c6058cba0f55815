"""Several nodes. torchrun starts `redshard serve` once for each rank, and the first has the API.

That process listens for the others for as long as it lives, and each engine that it starts takes
their connections anew. The others only keep a follower running, so restarts work across nodes too.
"""

import logging
import os
import select
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from redshard_router.settings import StartupError
from redshard_server.parallel.processes import spawn_follower

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

log = logging.getLogger(__name__)

_GREETING = b"redshard rank %6d\n"
_GREETING_SECONDS = 5
_MEETING = timedelta(minutes=30)


@dataclass
class Job:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    host: str
    port: int
    listener: socket.socket | None = None
    """For followers. Rank 0's engine inherits it."""

    @property
    def one_node(self) -> bool:
        return self.ranks == self.local_ranks

    def store(self, prefix: str) -> "Store":
        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        return PrefixStore(f"redshard/{prefix}", self._store)

    @cached_property
    def _store(self) -> "Store":
        """torchrun hosts it, unless it was told to leave that to rank 0's first process."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        torchrun_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        ours = self.rank == 0 and not (self.listener or torchrun_hosts)
        return TCPStore(self.host, self.port, is_master=ours, timeout=_MEETING)

    def pick(self, gpus: list[int]) -> int:
        if len(gpus) < self.local_ranks:
            raise StartupError(f"a node has {self.local_ranks} ranks, but {len(gpus)} GPUs")
        return gpus[self.local_rank]

    def listen(self) -> socket.socket:
        store, dual = self.store("api"), socket.has_dualstack_ipv6()
        if self.one_node:
            self.listener = socket.create_server(("127.0.0.1", 0))
        else:
            family = socket.AF_INET6 if dual else socket.AF_INET
            self.listener = socket.create_server(
                ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
            )
        store.set("port", str(self.listener.getsockname()[1]))
        return self.listener

    def admit(self) -> list[socket.socket]:
        """A connection from each follower, in order of rank. Any other is dropped."""
        assert self.listener
        log.info("Waiting for the other %d ranks", self.ranks - 1)
        wanted = {_GREETING % rank: rank for rank in range(1, self.ranks)}
        admitted: dict[int, socket.socket] = {}
        while len(admitted) < len(wanted):
            connection, _ = self.listener.accept()
            connection.settimeout(_GREETING_SECONDS)
            with suppress(OSError, KeyError):
                rank = wanted[connection.recv(len(_GREETING % 0), socket.MSG_WAITALL)]
                admitted[rank] = _prompt(connection)
                continue
            connection.close()
        return [admitted[rank] for rank in sorted(admitted)]

    def follow(self, folder: Path, draft: Path | None = None) -> int:
        """Gives each engine a follower, until the API process has gone.

        torchrun signals all ranks at once. This one sees its engine out, so that requests drain.
        """
        address = "127.0.0.1" if self.one_node else self.host, int(self.store("api").get("port"))
        folders, signalled = [str(path) for path in (folder, draft) if path], threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: signalled.set())
        while not signalled.is_set():
            try:
                connection = _prompt(socket.create_connection(address, timeout=60))
                connection.sendall(_GREETING % self.rank)
            except ConnectionError:
                return 0
            except OSError as error:
                log.error("Stopped: rank 0 cannot be reached: %s", error)
                return 1
            with connection, spawn_follower(connection, *folders, own_session=True) as follower:
                hang_up = select.poll()
                hang_up.register(connection, select.POLLRDHUP)
                try:
                    while follower.poll() is None and not hang_up.poll(100):
                        pass
                finally:
                    follower.kill()
        return 0


def find_job() -> Job | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
    rank, ranks, local_rank, local_ranks, port = (int(os.environ[name]) for name in names)
    return Job(rank, ranks, local_rank, local_ranks, os.environ["MASTER_ADDR"], port)


def outward_interface(connections: list[socket.socket]) -> str | None:
    """What these go through, if not loopback. gloo would go by the host's name, which may be."""
    import psutil  # every start of the API process imports this module

    used = {connection.getsockname()[0].removeprefix("::ffff:") for connection in connections}
    for name, addresses in psutil.net_if_addrs().items():
        if name != "lo" and used & {address.address for address in addresses}:
            return name
    return None


def _prompt(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
