"""Where the GPU's launch configurations come from, and whether measured ones can be kept."""

import torch

from redshard_server.doctor.facts import Finding, Gpu
from redshard_server.doctor.system import can_create
from redshard_server.tune.gpu import has_measured_table, identity
from redshard_server.tune.store import Store, cache_folder


def check_tuning(gpu: Gpu, auto_tune: bool) -> Finding:
    folder = cache_folder()
    cached = len(Store(folder, identity(torch.device("cuda", 0))).results)
    summary = f"the cache has {cached} results for this GPU and these libraries, and "
    if has_measured_table(gpu.architecture):
        return Finding("", "ok", f"{summary}the table for {gpu.architecture} is measured")
    if not auto_tune:
        return Finding("", "ok", f"{summary}only `redshard tune` adds to them")
    if not can_create(folder):
        return Finding("", "error", f"{folder} cannot be written, so every start tunes anew")
    return Finding("", "ok", f"{summary}a new model's first start tunes for under two minutes")
