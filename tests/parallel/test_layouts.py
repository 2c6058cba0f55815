"""The choice of a sharding and of its devices, from a config alone."""

import json
from types import SimpleNamespace

import pytest
import torch

from redshard_router.settings import Settings, StartupError
from redshard_server.parallel import topology
from redshard_server.parallel.engine import choose_devices
from redshard_server.parallel.layouts import Planner
from redshard_server.parallel.messages import Layout
from redshard_server.parallel.torchrun import Job
from tests.text.checkpoints import SMOLLM, hub_tokenizer

GPU = torch.device("cuda")
LLAMA_70B = {
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    "max_position_embeddings": 131072, "dtype": "float16",
}  # fmt: skip
PARAMETERS = 70_553_706_496
# Infinity Fabric links between the eight halves of four MI250 cards.
LINKS = {
    (0, 1): 4, (2, 3): 4, (4, 5): 4, (6, 7): 4, (0, 6): 2, (2, 4): 2,
    (0, 2): 1, (1, 3): 1, (1, 5): 1, (3, 7): 1, (4, 6): 1, (5, 7): 1,
}  # fmt: skip


def write(path, **properties):
    path.mkdir(parents=True)
    (path / "properties").write_text("".join(f"{k} {v}\n" for k, v in properties.items()))


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """On a node of four MI250 cards, of which the `visible` halves are seen, in that order."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2 * PARAMETERS)  # sparse
    write((nodes := tmp_path / "nodes") / "0", simd_count=0, location_id=0)
    for half in range(8):
        write(nodes / str(half + 1), simd_count=416, domain=0, location_id=(0xC1 + 5 * half) << 8)
        write(nodes / f"{half + 1}/io_links/0", type=2, node_from=half + 1, node_to=0)
    for at, (pair, count) in enumerate(LINKS.items(), 1):
        for a, b in (pair, pair[::-1]):
            ends = {"node_from": a + 1, "node_to": b + 1}
            write(nodes / f"{a + 1}/io_links/{at}", type=11, **ends, max_bandwidth=50_000 * count)
    monkeypatch.setattr(topology, "NODES", nodes)

    def choose(visible, replica=0, job=None, **settings):
        gpus = [
            SimpleNamespace(total_memory=64 << 30, pci_domain_id=0, pci_bus_id=0xC1 + 5 * half)
            for half in visible
        ]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        settings = Settings(model="test", **settings)
        layout, devices = choose_devices(tmp_path, settings, GPU, replica, job)
        return layout, [visible[int(device[5:] or 0)] for device in devices]

    return choose


def test_each_rank_of_llama_70b_holds_a_quarter(choose, tmp_path):
    (rank,) = Planner(tmp_path, Settings(model="test"), GPU).footprints(Layout(4))
    norms = 161 * 8192
    assert rank.weights == 2 * ((PARAMETERS - norms) // 4 + norms)
    assert rank.token_bytes == 80 * 2 * 2 * 128 * 2


def test_the_default_is_the_smallest_that_fits_and_a_pipeline_only_if_it_must_be(choose):
    assert choose(range(8)) == (Layout(4), [0, 1, 2, 3])
    assert choose(range(3))[0] == Layout(1, 3)
    assert choose(range(8), quantize="int8")[0] == Layout(2)
    assert choose(range(8), quantize="int4") == (Layout(), [0])
    assert choose(range(8), dtype="float32")[0] == Layout(8)
    assert choose(range(6), dtype="float32")[0] == Layout(2, 3)  # five leave no context
    assert choose(range(8), pipeline_parallel_size=4)[0] == Layout(1, 4)


def test_a_pair_stays_on_one_card_and_replicas_do_not_overlap(choose):
    settings = {"quantize": "int8", "data_parallel_size": 2}
    chosen = [choose([1, 2, 6, 4, 3, 5], replica, **settings)[1] for replica in range(2)]
    assert chosen == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("visible", "settings", "message"),
    [
        (2, {}, r"131.4 GiB, and 120.3 GiB of 2 GPUs.* on 4 .*-size 4\. .*--quantize int8"),
        (8, {"tensor_parallel_size": 1}, r"60.2 GiB of 1 GPU .*--quantize int4"),
        (4, {"data_parallel_size": 2}, "120.3 GiB of 2 GPUs"),
        (2, {"tensor_parallel_size": 4}, "-size 4 needs 4 GPUs, but this process sees 2"),
        (2, {"data_parallel_size": 3}, "^--data-parallel-size 3 needs 3 GPUs"),
        (8, {"pipeline_parallel_size": 81}, "cannot split 80 layers"),
    ],
)
def test_what_cannot_run_is_refused_with_what_can(choose, visible, settings, message):
    with pytest.raises(StartupError, match=message):
        choose(range(visible), **settings)


def test_a_job_keeps_tensor_groups_within_its_nodes(choose):
    job = Job(0, 8, 0, 4, "", 0)
    assert choose(range(4), job=job)[0] == Layout(4, 2)
    assert choose(range(4), job=job, tensor_parallel_size=8)[0] == Layout(8, 1)
    assert choose(range(4), job=job, pipeline_parallel_size=4)[0] == Layout(2, 4)
    with pytest.raises(StartupError, match="torchrun started 8 ranks"):
        choose(range(4), job=job, pipeline_parallel_size=3)


def test_an_impossible_size_is_refused_with_those_that_work(tmp_path):
    settings, cpu = Settings(model="test", tensor_parallel_size=2), torch.device("cpu")
    with pytest.raises(StartupError, match=r"9 heads and 3 KV heads; these sizes can: 1, 3, 9$"):
        choose_devices(hub_tokenizer(SMOLLM), settings, cpu, 0, None)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(StartupError, match=r"only the native families.*gpt2"):
        choose_devices(tmp_path, settings, cpu, 0, None)
