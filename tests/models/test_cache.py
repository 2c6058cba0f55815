"""What the KV pool holds: windows free their pages, and 8 bits nearly double it."""

import pytest

from redshard_router.engine.tables import most_pages
from redshard_router.messages import Request
from redshard_server.worker.groups import Groups
from tests.models.common import Engine, random_model

GEMMA_12B = ([1024] * 5 + [0]) * 8


def test_gemma_12b_at_32k_takes_under_a_quarter_of_full_attention():
    groups = Groups(GEMMA_12B, GEMMA_12B)
    assert most_pages(groups.kept, 16, 32768) * groups.depth < 0.2 * 48 * 32768 / 16


@pytest.mark.parametrize("windows", [GEMMA_12B[:34], [128, 0] * 12, [0] + [9] * 27, [7] * 3])
def test_no_two_layers_of_a_stage_share_a_place(windows):
    for own in (windows, windows[: len(windows) // 2], windows[len(windows) // 2 :]):
        groups = Groups(windows, own)
        assert len(set(groups.places)) == len(own) and len(groups.windows) <= 8
        assert [groups.windows[group] for group, _ in groups.places] == own


def test_a_long_request_holds_only_its_windows_pages(tmp_path):
    random_model("gemma3").save_pretrained(tmp_path)
    engine = Engine(tmp_path)
    engine.run([Request(0, [1, 2, 3] * 130, 40)])
    held = engine.updates[-4].kv_usage * engine.capacity.pages
    assert 27 < round(held) <= 27 + 3


def test_eight_bits_hold_more_and_change_scores_little(tmp_path):
    random_model("qwen3", head_dim=64).save_pretrained(tmp_path)
    scores, sizes = [], []
    for kind in ("auto", "int8"):
        engine = Engine(tmp_path, kv_cache_dtype=kind, max_num_batched_tokens=48)
        engine.run([Request(0, list(range(99)), 1, prompt_logprobs=0)])
        scores.append([s.logprob for u in engine.updates for _, p in u.prompt_scores for s in p])
        sizes.append(engine.capacity.page_bytes)
    assert scores[1] != scores[0] and scores[1] == pytest.approx(scores[0], abs=0.15)
    assert sizes[0] / sizes[1] > 2 * 1.9  # from float32
