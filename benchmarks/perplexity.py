"""The engine's perplexity on a text, as the checkpoint is stored and with each --quantize.

python -m benchmarks.perplexity HuggingFaceTB/SmolLM2-135M-Instruct book.txt
"""

import argparse
import math
from pathlib import Path
from typing import get_args

from tokenizers import Tokenizer

from redshard_router.messages import Request
from redshard_router.settings import CacheDtypeName, DtypeName, QuantizeName, Settings, StartupError
from redshard_server.hub import resolve
from tests.models.common import Engine


def windows(ids: list[int], length: int, count: int) -> list[list[int]]:
    """Spread evenly over the text, with no overlap."""
    whole = [ids[at : at + length] for at in range(0, len(ids) - length + 1, length)]
    return whole[:: max(1, len(whole) // count)][:count]


def measure(folder: Path, prompts: list[list[int]], **settings: object) -> tuple[float, int]:
    """The perplexity of every token but each prompt's first, and the bytes of the weights."""
    engine = Engine(folder, enforce_eager=True, max_model_len=len(prompts[0]) + 1, **settings)
    engine.run([Request(at, prompt, 1, prompt_logprobs=0) for at, prompt in enumerate(prompts)])
    scores = [s.logprob for u in engine.updates for _, some in u.prompt_scores for s in some]
    return math.exp(-sum(scores) / len(scores)), engine.worker.model.weight_bytes


def main() -> None:
    names = ["none", *get_args(QuantizeName)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--quantize", nargs="+", choices=names, default=names)
    parser.add_argument("--dtype", choices=get_args(DtypeName), default="auto")
    parser.add_argument("--kv-cache-dtype", choices=get_args(CacheDtypeName), default="auto")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()
    if args.length < 2 or args.windows < 1:
        parser.error("--length must be at least 2, and --windows at least 1")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")

    folder = resolve(Settings(model=args.model))
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if not (prompts := windows(ids, args.length, args.windows)):
        parser.error(f"{args.text} has {len(ids)} tokens, fewer than --length")
    print(f"{len(prompts)} windows of {args.length} tokens")
    first = None
    for name in args.quantize:
        perplexity, size = measure(
            folder,
            prompts,
            quantize=None if name == "none" else name,
            dtype=args.dtype,
            kv_cache_dtype=args.kv_cache_dtype,
            kv_cache_tokens=8 * args.length,
        )
        first = first or perplexity
        print(f"{name:5} {perplexity:8.3f} {perplexity / first - 1:+7.2%} {size / 1e6:7.0f} MB")


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        raise SystemExit(str(error)) from error
