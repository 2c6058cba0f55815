"""Redshard, over HTTP, beside Transformers, in this process, on the CPU.

python -m benchmarks.cpu --dtype float32

Both generate greedily from the same token ids, with EOS ignored. Each figure is the best of
several rounds, and counts only the tokens that were asked for.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from tests.api.harness import RealServer

Job = tuple[list[int], int]
WORKLOADS = {"one stream": (1, (128, 128), (128, 128)), "16 at once": (16, (16, 256), (16, 256))}
"""Requests, and the ranges of their prompt and output lengths."""


def ours(server: RealServer, jobs: list[Job]) -> None:
    def ask(job: Job) -> None:
        body = {"prompt": job[0], "max_tokens": job[1], "temperature": 0, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=body, timeout=600).json()
        assert reply["usage"]["completion_tokens"] == job[1]

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(ask, jobs))


def padded(model: Any, jobs: list[Job]) -> None:
    width, new = max(len(prompt) for prompt, _ in jobs), max(new for _, new in jobs)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in jobs])
    model.generate(ids, attention_mask=ids > 0, max_new_tokens=new, min_new_tokens=new)


def continuous(model: Any, jobs: list[Job]) -> None:
    config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=256)
    sizes = ContinuousBatchingConfig(num_blocks=256, page_size=32, max_batch_tokens=256)
    with model.continuous_batching_context_manager(
        generation_config=config, continuous_batching_config=sizes
    ) as manager:
        for prompt, new in jobs:
            manager.add_request(prompt, max_new_tokens=new)
        results = [manager.get_result(timeout=600) for _ in jobs]
    assert sum(len(r.generated_tokens) for r in results) == sum(new for _, new in jobs)


def rate(run: Callable[[list[Job]], None], workload: str, rounds: int) -> float:
    count, prompts, outputs = WORKLOADS[workload]
    best = 0.0
    for seed in range(rounds):  # the same lengths and new tokens, so that no cache helps
        lengths, tokens = random.Random(0), random.Random(f"{workload}{seed}")
        jobs = [
            (tokens.choices(range(1, 9999), k=lengths.randint(*prompts)), lengths.randint(*outputs))
            for _ in range(count)
        ]
        start = time.perf_counter()
        run(jobs)
        best = max(best, sum(new for _, new in jobs) / (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def report(name: str, run: Callable[[list[Job]], None], workloads: list[str]) -> None:
        for workload in workloads:
            print(
                f"{workload}, {name}: {rate(run, workload, args.rounds):.1f} tokens/s", flush=True
            )

    flags = ["--device=cpu", f"--dtype={args.dtype}"]
    with (
        tempfile.TemporaryDirectory() as logs,
        RealServer(args.model, Path(logs), *flags, "--speculate=0") as server,
    ):
        report("Redshard", partial(ours, server), list(WORKLOADS))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    report("generate", partial(padded, model), list(WORKLOADS))
    report("continuous batching", partial(continuous, model), ["16 at once"])


if __name__ == "__main__":
    main()
