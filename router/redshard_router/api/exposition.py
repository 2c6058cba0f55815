"""Prometheus's text format.

An inference gateway scrapes many times a second, on the loop that streams tokens. So the text
around each series' numbers is made once, and a scrape only fills them in. prometheus-client takes
twenty times as long over the same lines.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple, TypeVar

SECONDS = tuple(float(f"{n}e{power}") for power in range(-4, 3) for n in (1, 1.5, 2, 3, 5, 7))
TOKENS = tuple(float(n * 10**power) for power in range(6) for n in (1, 2, 5))

Kind = Literal["gauge", "counter", "histogram", "untyped"]
Labels = tuple[tuple[str, str], ...]
Name = TypeVar("Name", bound=str)


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


Value = float | Histogram


class Family(NamedTuple):
    name: str
    kind: Kind
    meaning: str
    series: Mapping[Labels, Value]


def by(label: str, values: Mapping[Name, Value]) -> dict[Labels, Value]:
    """A series for each value of one label."""
    return {((label, name),): value for name, value in values.items()}


def render(families: Iterable[Family]) -> bytes:
    parts = []
    for name, kind, meaning, series in families:
        parts.append(f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n")
        for labels, value in series.items():
            if isinstance(value, Histogram):
                totals = list(accumulate(value.counts))
                form = _histogram_form(name, labels, value.bounds)
                parts.append(form % (*totals, totals[-1], value.sum))
            else:
                parts.append(_form(name, labels, "%r") % float(value))
    return "".join(parts).encode(errors="replace")


@cache
def _histogram_form(name: str, labels: Labels, bounds: tuple[float, ...]) -> str:
    edges = [*map(str, bounds), "+Inf"]
    buckets = "".join(_form(f"{name}_bucket", (*labels, ("le", edge)), "%d") for edge in edges)
    return buckets + _form(f"{name}_count", labels, "%d") + _form(f"{name}_sum", labels, "%r")


@lru_cache(4096)  # the names of adapters come and go
def _form(name: str, labels: Labels, gap: str) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "%": "%%"})
    pairs = ",".join(f'{key}="{value.translate(escapes)}"' for key, value in labels)
    return f"{name}{{{pairs}}} {gap}\n" if pairs else f"{name} {gap}\n"
