"""The file of results for one kind of device and one set of libraries, shared by processes."""

import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

log = logging.getLogger(__name__)

Key = tuple[str | int, ...]
Results = dict[Key, Any]
Watch = Callable[[str], AbstractContextManager[None]]
"""Surrounds the trial of that name, or raises `Faulted`."""

_MERGE_SECONDS = 5


class Faulted(Exception):
    """An earlier process ended during this trial."""


class _File(msgspec.Struct):
    identity: dict[str, str]
    results: list[tuple[Key, Any]]
    checksum: str


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "redshard"


class Store:
    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        """`identity` is all that would make the results stale."""
        self.identity, self.path = identity, folder / f"tuning-{digest(identity)}.json"
        self.results: Results = {}
        self._complained = False
        self.read()

    def read(self) -> None:
        try:
            file = msgspec.json.decode(self.path.read_bytes(), type=_File)
            if file.checksum != digest([self.identity, file.results]):
                raise ValueError("its checksum is wrong")
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError, msgspec.DecodeError) as error:
            if not self._complained:
                log.warning("Passing over the damaged tuning cache %s: %s", self.path, error)
            self._complained = True
            return
        self.results |= dict(file.results)

    def add(self, results: Mapping[Key, Any]) -> OSError | None:
        """Merges them with what others have saved. Returns what kept them from the disk."""
        with _locked(self.path.with_suffix(".lock"), time.monotonic() + _MERGE_SECONDS):
            self.read()
            self.results |= results
            pairs = list(self.results.items())
            file = _File(self.identity, pairs, digest([self.identity, pairs]))
            try:
                _replace(self.path, msgspec.json.encode(file))
            except OSError as error:
                return error
        return None

    @contextmanager
    def claim(
        self, work: object, deadline: float, settle: Callable[[], None]
    ) -> Iterator[tuple[Watch, bool]]:
        """Waits for any process that is doing the same work, and says whether there was one.

        A trial that faults the GPU ends the process. So the lock's file names the trial that is
        under way, and a name that is found there is never tried again. `settle` waits for the GPU,
        and raises once it has faulted.
        """
        path = self.path.with_suffix(f".{digest(work)}.lock")
        with _locked(path, deadline) as (file, waited):
            self.read()
            if file and (name := file.read().decode(errors="replace")):
                log.warning("The last tuning ended during this trial, so it is left out: %s", name)
                self.add({("fault", name): True})

            def note(name: str) -> None:
                if file:
                    with suppress(OSError):
                        file.truncate(0)
                        file.write(name.encode())

            @contextmanager
            def watch(name: str) -> Iterator[None]:
                if ("fault", name) in self.results:
                    raise Faulted(name)
                settle()
                note(name)
                try:
                    yield
                finally:
                    settle()
                    note("")

            note("")
            yield watch, waited


@contextmanager
def _locked(path: Path, deadline: float) -> Iterator[tuple[IO[bytes] | None, bool]]:
    """The file if it could be locked, and whether another held it. Locks only save work, so
    a folder that is read-only or has no locks goes without."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError:
        yield None, False
        return
    with file:
        waited = False
        while (busy := _busy(file)) and time.monotonic() < deadline:
            waited = True
            time.sleep(0.1)
        file.seek(0)
        yield (file if busy is False else None), waited


def _busy(file: IO[bytes]) -> bool | None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _replace(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_bytes(data)
        draft.replace(path)
