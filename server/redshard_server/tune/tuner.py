"""Lays measured choices over the device's table, and measures those that a model lacks."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import torch

from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.tuning import Product, Shape, Sweep, Tuning
from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings
from redshard_server.tune.attention import SWEEPS, SweepContest, Workload, attention_key
from redshard_server.tune.calls import Matrices
from redshard_server.tune.gemms import tune_gemms
from redshard_server.tune.products import ProductContest, free_tokens, product_key
from redshard_server.tune.recording import record
from redshard_server.tune.rig import Rig
from redshard_server.tune.search import Contest, Search, Standing
from redshard_server.tune.store import Key, Store, Watch, digest
from redshard_server.worker.attention_setup import AttentionSetup
from redshard_server.worker.graphs import MAX_GRAPH_TOKENS
from redshard_server.worker.shard import ShardWorker

log = logging.getLogger(__name__)

SEARCH_SECONDS = 80
"""At a first start. What follows the search takes a few more."""
_COPIES_SECONDS = 25
_GRACE_SECONDS = 25
_THOROUGH_BREADTH = 3


class Tuner:
    def __init__(
        self,
        store: Store,
        table: Tuning,
        table_is_measured: bool,
        attention: AttentionSetup,
        open_rig: Callable[[], AbstractContextManager[Rig]],
    ) -> None:
        self.store, self.table, self.table_is_measured = store, table, table_is_measured
        self.attention, self.open_rig = attention, open_rig
        self._layers: list[Matrices] = []
        self._head: list[Matrices] = []
        self._follows = False

    @property
    def matrices(self) -> list[Matrices]:
        """All that `tune` has seen the model multiply."""
        return self._head + self._layers

    @property
    def tuning(self) -> Tuning:
        results, dtype = self.store.results, self.attention.dtype
        sweeps = [results.get(attention_key(self.attention, kind)) for kind in SWEEPS]
        narrow, wide = (sweep and Sweep(*sweep) for sweep in sweeps)
        return replace(
            self.table,
            free_tokens=results.get(self._free_key, self.table.free_tokens),
            measured={
                (Shape._make(key[2:-1]), int(key[-1])): product and Product(*product)
                for key, product in results.items()
                if key[:2] == ("product", str(dtype))
            },
            measured_sweeps=(narrow, wide) if narrow and wide else None,
        )

    @property
    def backend(self) -> str | None:
        """The faster for prompts, where both have been timed."""
        return self.store.results.get(attention_key(self.attention, "backend"))

    @torch.inference_mode()
    def tune(self, worker: ShardWorker, ops: TritonOps, settings: Settings) -> bool:
        """Returns whether the choices may have changed."""
        # Every rank runs these two steps, whatever it has cached: they hold collectives.
        self._layers = record(ops, lambda: worker.rehearse([1], []), worker.step_tokens)
        self._head = record(ops, lambda: worker.rehearse([], [1]), worker.max_rows)
        self._follows = worker.model.place.rank > 0
        attention = (attention_key(self.attention, kind) for kind in (*SWEEPS, "backend"))
        others, tune_gemms = {*attention, self._free_key}, partial(self._tune_gemms, worker)
        return self._search(self.matrices, others, settings, SEARCH_SECONDS, tune_gemms)

    @torch.inference_mode()
    def tune_copies(self, packed: list[Matrices], settings: Settings) -> None:
        """Follows `tune`, so that the copies must beat the best that the dense weights can do."""
        self._search(packed, set(), settings, _COPIES_SECONDS)

    def knows(self, shape: Shape) -> bool:
        """Whether its products have been timed on this kind of GPU."""
        return self.table_is_measured or (shape, 1) in self.tuning.measured

    def _search(
        self,
        groups: list[Matrices],
        others: set[Key],
        settings: Settings,
        seconds: int,
        tune_gemms: Callable[[Watch], None] | None = None,
    ) -> bool:
        """Times the products of `groups`, and the choices that `others` names."""
        products = _by_key(self.attention.dtype, groups)
        keys, start, thorough = {*products, *others}, time.monotonic(), settings.retune
        automatic = settings.auto_tune and not self.table_is_measured
        if not ((thorough and keys) or (automatic and keys - self.store.results.keys())):
            return False

        patience, limit = (math.inf, math.inf) if thorough else (seconds + _GRACE_SECONDS, seconds)
        if not thorough:
            log.info("Tuning for this GPU and model, once and for about %d s at most", seconds)
        if self._follows:
            time.sleep(1)  # so that the work falls to the rank that shows its progress
        with self.store.claim(sorted(map(str, keys)), start + patience, self._settle) as claim:
            watch, waited = claim
            due = keys if thorough and not waited else keys - self.store.results.keys()
            if not due or time.monotonic() > start + limit:
                log.info("Another process has done the tuning, or is still at it")
                return True
            try:
                with self.open_rig() as rig:
                    if tune_gemms and thorough and torch.version.hip:
                        tune_gemms(watch)
                    breadth = _THOROUGH_BREADTH if thorough else 1
                    search = Search(rig.compiler, watch, breadth, start + limit)
                    self._measure(rig, search, products.values(), due)
            except Exception as error:  # such as a lack of memory
                if thorough:
                    raise
                self._settle()
                log.warning("Serving without the rest of the tuning, which failed: %r", error)
        log.info("Tuning took %.0f s", time.monotonic() - start)
        return True

    @property
    def _free_key(self) -> Key:
        layers = [(matrices.shape, len(matrices.calls)) for matrices in self._layers]
        return ("free_tokens", str(self.attention.dtype), digest(layers))

    def _settle(self) -> None:
        torch.get_device_module(self.attention.device).synchronize()

    def _measure(
        self, rig: Rig, search: Search, products: Iterable[tuple[Matrices, int]], due: set[Key]
    ) -> None:
        tuning, workload = self.tuning, Workload(rig, self.attention)
        step_bytes = sum(matrices.nbytes for matrices in self.matrices)
        contests: list[Contest] = [SweepContest(workload, tuning, kind) for kind in SWEEPS]
        for matrices, rung in products:
            contests.append(ProductContest(rig, tuning, matrices, rung, step_bytes))
        standings = search.run(contest for contest in contests if contest.key in due)
        self._settle()  # after a fault, every trial has failed for no reason of its own
        found = {standing.contest.key: standing.winner for standing in standings}
        self.store.results |= found
        for standing in standings:
            log.log(logging.INFO if search.breadth > 1 else logging.DEBUG, "%s", _line(standing))

        if (key := attention_key(self.attention, "backend")) in due:
            found[key] = workload.faster_backend(self.tuning, search.watch)
        if self._free_key in due:
            found[self._free_key] = free_tokens(rig, self.tuning, self._layers)
        if error := self.store.add(found):
            log.warning("The tuning cannot be saved, so it holds for this run only: %s", error)
        else:
            rest = ". Time ran out, and `redshard tune` would go further" * search.cut_short
            trials = sum(len(standing.seconds) for standing in standings)
            log.info("Saved the best of %d trials in %s%s", trials, self.store.path, rest)

    def _tune_gemms(self, worker: ShardWorker, watch: Watch) -> None:
        steps = [n for n in worker.token_sizes if n <= MAX_GRAPH_TOKENS or n == worker.step_tokens]
        work = [
            (matrices, tokens)
            for group, sizes in ((self._layers, steps), (self._head, worker.pick_sizes))
            for tokens in sizes
            for matrices in group
            if matrices.shape.layout == "dense"
        ]
        for results in tune_gemms(TorchOps(), self.attention.dtype, work, watch):
            self.store.add(results)


def _by_key(dtype: torch.dtype, groups: list[Matrices]) -> dict[Key, tuple[Matrices, int]]:
    return {product_key(dtype, each, rung): (each, rung) for each in groups for rung in each.rungs}


def _line(standing: Standing) -> str:
    contest, winner = standing.contest, standing.winner
    before, after = (standing.seconds.get(c, math.nan) * 1e6 for c in (contest.starts[0], winner))
    name = " ".join(map(str, contest.key)).replace("torch.", "")
    return f"{name}: from {before:.0f} to {after:.0f} us, with {winner or 'the library'}"
