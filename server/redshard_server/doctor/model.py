"""Starts an engine as `redshard serve` would, and reports its memory plan and speed bound."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from redshard_kernels.paging import head_bytes
from redshard_kernels.twins import TorchOps
from redshard_router.messages import Start
from redshard_router.settings import Settings
from redshard_server.bench.shape import Context, Shape
from redshard_server.doctor.facts import Finding
from redshard_server.models.base import Model
from redshard_server.models.load import open_model
from redshard_server.parallel.engine import start_engine
from redshard_server.parallel.leader import ShardedWorker
from redshard_server.parallel.messages import Layout
from redshard_server.worker.shard import ShardWorker

_WHOLE_VOCABULARY = 2**31
_LOADS = ((1, 128), (1, 4096), (32, 4096))
"""Requests, and the tokens of context that each has."""


def check_model(settings: Settings, folder: Path, bandwidth: Finding) -> list[Finding]:
    settings = msgspec.structs.replace(settings, auto_tune=False)
    start = Start(settings, str(folder), _WHOLE_VOCABULARY)
    engine, capacity, ready, _ = start_engine(start, 0, None, _lost)
    worker = engine.stage.worker if isinstance(engine, ShardedWorker) else engine
    assert isinstance(worker, ShardWorker)
    stages = _stages(worker.model, folder, settings)
    layout = Layout(worker.model.place.ranks, len(stages))
    figures: dict[str, float] = {
        "tensor_parallel_size": layout.tensor,
        "pipeline_parallel_size": layout.stages,
        "weight_bytes": max(stage.weight_bytes for stage in stages),
        "row_bytes": worker.rows.matrix.nbytes,
        "kv_bytes": capacity.pages * worker.page_bytes,
        "kv_tokens": ready.kv_tokens,
        "max_model_len": ready.max_model_len,
        "max_num_seqs": capacity.rows,
    }
    gib = {name: f"{value / 2**30:.2f} GiB" for name, value in figures.items()}
    dtype = str(worker.model.dtype).removeprefix("torch.")
    kind = "int8" if (int8 := worker.model.config.int8_cache) else dtype
    summary = (
        f"with {layout.flags}, each of {layout.size} ranks has about "
        * (layout.size > 1)
        + f"{gib['weight_bytes']} of weights, {gib['row_bytes']} for the state of {capacity.rows} "
        f"requests, and {gib['kv_bytes']} of {kind} KV cache, which holds {ready.kv_tokens:,} "
        f"tokens; the context is {ready.max_model_len:,}"
    )
    _, kv_heads, size = worker.model.heads
    shape = Shape(
        dtype=dtype,
        weight_bytes=sum(stage.step_bytes for stage in stages),
        kv_bytes=2 * kv_heads * head_bytes(size, worker.model.dtype, int8),
        windows=tuple(window for stage in stages for window in stage.windows),
    )
    plan = Finding("memory plan", "ok", summary, figures=figures)
    return [plan, *_speed_bounds(shape, layout.stages, figures, bandwidth.figures)]


def _lost(cause: str) -> NoReturn:
    """The sandbox reports a child's last words."""
    print(cause, flush=True)
    os._exit(1)


def _stages(first: Model, folder: Path, settings: Settings) -> list[Model]:
    """One rank's part of each stage. Other processes hold the later ones."""
    declare, meta = open_model(folder, settings).declare, torch.device("meta")
    later = (replace(first.place, stage=at, group=None) for at in range(1, first.place.stages))
    return [first, *(declare(first.config, first.dtype, meta, TorchOps(), at) for at in later)]


def _speed_bounds(
    shape: Shape, stages: int, plan: dict[str, float], rates: dict[str, float]
) -> Iterator[Finding]:
    """A token takes at least as long as reading the weights and the KV, stage after stage. Ranks
    read side by side, and a pipeline's stages each have a share of the requests in hand."""
    kind = "peak" if "peak_gb_per_s" in rates else "copy"
    rate = rates[f"{kind}_gb_per_s"]
    for requests, context in dict.fromkeys((n, min(c, plan["max_model_len"])) for n, c in _LOADS):
        if requests * context <= plan["kv_tokens"] and requests <= plan["max_num_seqs"]:
            together = [Context(context)] * -(-requests // stages)
            speed = requests * rate * 1e9 / shape.step_bytes(together)
            summary = (
                f"{speed:,.0f} tokens/s for a batch of {requests} with {context:,} tokens each, "
                f"at the {kind} rate"
            )
            figures = {"requests": requests, "context": context, "tokens_per_s": speed}
            yield Finding("speed bound", "ok", summary, figures=figures)
