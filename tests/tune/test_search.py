import math
from concurrent.futures import Future
from contextlib import nullcontext
from typing import NamedTuple

import pytest

from redshard_server.tune.search import Search, doubled, restaged
from tests.tune.common import Instant


class Tile(NamedTuple):
    rows: int
    stages: int


SMALL = Tile(2, 1)


def bowl(tile):
    return 1 + abs(math.log2(tile.rows / 32)) + abs(tile.stages - 3)


class Toy:
    def __init__(self, seconds=bowl, worth=1, starts=(SMALL,), trials=None):
        self.key, self.seconds, self.worth, self.starts = ("toy", worth), seconds, worth, starts
        self.trials = [] if trials is None else trials

    def neighbours(self, tile):
        return doubled(tile, rows=(1, 256)) + restaged(tile, most=6) if tile else []

    def launch(self, tile):
        pass

    def measure(self, tile):
        self.trials.append((self.worth, tile))
        return self.seconds(tile)


def winner(toy, compiler=None, breadth=1):
    search = Search(compiler or Instant(), nullcontext, breadth, math.inf)
    (standing,) = search.run([toy])
    assert not search.cut_short
    return standing.winner


def test_climbs_to_the_best_and_tries_nothing_twice():
    assert winner(toy := Toy()) == Tile(32, 3)
    assert len(set(toy.trials)) == len(toy.trials) < 9 * 6 / 2


def test_a_broader_search_leaves_a_local_dip():
    def seconds(tile):
        return {SMALL: 5, Tile(4, 1): 6, Tile(8, 1): 1}.get(tile, 9)

    assert winner(Toy(seconds)) == SMALL
    assert winner(Toy(seconds), breadth=2) == Tile(8, 1)


def test_noise_does_not_displace_what_is_in_use():
    assert winner(Toy(lambda tile: 1 if tile == SMALL else 0.995)) == SMALL


@pytest.mark.parametrize(("library", "best"), [(1.5, Tile(32, 3)), (0.5, None)])
def test_climbs_on_while_the_library_leads(library, best):
    toy = Toy(lambda tile: bowl(tile) if tile else library, starts=(None, SMALL))
    assert winner(toy) == best


@pytest.mark.parametrize("flaw", ["compiles", "fits", "matches"])
@pytest.mark.parametrize("flawed", [SMALL, Tile(32, 3)])
def test_a_flawed_candidate_never_wins(flaw, flawed):
    class Picky(Toy):
        def launch(self, tile):
            return flaw == "compiles" and tile == flawed

        def measure(self, tile):
            if tile == flawed and flaw == "fits":
                raise RuntimeError("out of resources")
            return {"matches": math.inf}.get(flaw, 0.1) if tile == flawed else bowl(tile)

    class Failing(Instant):
        def submit(self, launch):
            if not launch():
                return super().submit(launch)
            (future := Future()).set_exception(RuntimeError("the compiler crashed"))
            return future

    best = winner(Picky(starts=(SMALL, Tile(4, 2))), Failing())
    assert best != flawed
    assert bowl(best) <= 2


def test_a_deadline_leaves_the_least_valuable_work_undone():
    trials = []
    toys = [Toy(worth=worth, trials=trials) for worth in (0.001, 0.2, 1)]
    search = Search(Instant(), nullcontext, 1, deadline=12, clock=lambda: len(trials))
    slight, middling, great = search.run(toys)
    assert search.cut_short
    assert len(trials) == 12
    assert len(great.seconds) > len(middling.seconds) > len(slight.seconds) == 0
    assert slight.winner == SMALL
    assert bowl(great.winner) < bowl(middling.winner) < bowl(slight.winner)


def test_a_stuck_compiler_does_not_hold_up_the_deadline():
    class Stuck(Instant):
        def submit(self, launch):
            return Future()

    ticks = iter(range(100))
    search = Search(Stuck(), nullcontext, 1, deadline=0.05, clock=lambda: next(ticks) / 100)
    assert [standing.winner for standing in search.run([Toy()])] == [SMALL]
    assert search.cut_short
