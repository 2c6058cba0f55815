"""Starts a worker as `redshard serve` would, and reports its memory plan and speed bound."""

from collections.abc import Iterator
from pathlib import Path

from redshard_router.messages import Start
from redshard_router.settings import Settings
from redshard_server.bench.shape import Context, Shape, read_shape
from redshard_server.doctor.facts import Finding
from redshard_server.worker.startup import start_worker

_WHOLE_VOCABULARY = 2**31
_LOADS = ((1, 128), (1, 4096), (32, 4096))
"""Requests, and the tokens of context that each has."""


def check_model(settings: Settings, folder: Path, bandwidth: Finding) -> list[Finding]:
    worker, capacity, ready = start_worker(Start(settings, str(folder), _WHOLE_VOCABULARY))
    dtype = str(worker.hidden.dtype).removeprefix("torch.")
    shape = read_shape(str(folder), dtype)
    weights = worker.model.weight_bytes
    tokens = capacity.pages * capacity.page_size
    figures: dict[str, float] = {
        "weight_bytes": weights,
        "row_bytes": worker.rows.matrix.nbytes,
        "kv_bytes": capacity.pages * worker.page_bytes,
        "kv_tokens": tokens,
        "max_model_len": ready.max_model_len,
        "max_num_seqs": capacity.rows,
    }
    gib = {name: f"{value / 2**30:.2f} GiB" for name, value in figures.items()}
    summary = (
        f"{gib['weight_bytes']} of {dtype} weights, {gib['row_bytes']} for the state of "
        f"{capacity.rows} requests, and {gib['kv_bytes']} of KV cache, which holds {tokens:,} "
        f"tokens; the context is {ready.max_model_len:,}"
    )
    plan = Finding("memory plan", "ok", summary, figures=figures)
    return [plan, *_speed_bounds(shape, figures, bandwidth.figures)]


def _speed_bounds(
    shape: Shape, plan: dict[str, float], rates: dict[str, float]
) -> Iterator[Finding]:
    """Decoding cannot be faster than reading the weights and the KV once for each step."""
    kind = "peak" if "peak_gb_per_s" in rates else "copy"
    rate = rates[f"{kind}_gb_per_s"]
    for requests, context in dict.fromkeys((n, min(c, plan["max_model_len"])) for n, c in _LOADS):
        if requests * context <= plan["kv_tokens"] and requests <= plan["max_num_seqs"]:
            speed = requests * rate * 1e9 / shape.step_bytes([Context(context)] * requests)
            summary = (
                f"{speed:,.0f} tokens/s for a batch of {requests} with {context:,} tokens each, "
                f"at the {kind} rate"
            )
            figures = {"requests": requests, "context": context, "tokens_per_s": speed}
            yield Finding("speed bound", "ok", summary, figures=figures)
