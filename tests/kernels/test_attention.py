import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch

from redshard_kernels import paging
from redshard_kernels.attention.base import Layout
from redshard_kernels.attention.check import TOLERANCE, attention_error
from redshard_kernels.attention.flash import FlashAttention, torch_varlen
from redshard_kernels.attention.select import choose_flash
from redshard_kernels.attention.tiles import COUNT, FIRST, PART, START, STOP, SteadyTiler
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import PAGE_SIZE, Heads, Inputs, LayerCache, Softmax
from tests.kernels.common import DEVICE, DTYPES, needs_gpu, triton_attention, triton_ops

HEADS = Heads(4, 2, 32)


def matches_twin(backend, heads, dtype, window=0, *step, **more):
    return attention_error(backend, heads, dtype, DEVICE, window, *step, **more) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(8, 2, 128), 0), (Heads(3, 1, 64), 50), (Heads(2, 2, 80), 0), (Heads(20, 1, 16), 0)],
)
def test_mixed_step(heads, window, dtype):
    assert matches_twin(triton_attention(heads, dtype), heads, dtype, window)


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize(
    ("entries", "shared"),
    [
        pytest.param([(2500, 1)], [], id="split decode"),
        pytest.param([(1500, 70), (1400, 3)], [], id="split prompt"),
        pytest.param(
            [(700, 1), (640, 20), (650, 1), (330, 1), (5, 1), (170, 2), (160, 1)],
            [(0, 4, 320), (0, 3, 640), (5, 7, 160)],
            id="nested prefixes",
        ),
    ],
)
def test_partial_results_merge(entries, shared, window):
    backend = triton_attention(HEADS, torch.float32, processors=32)
    assert matches_twin(backend, HEADS, torch.float32, window, entries, shared, padding=3)


@pytest.mark.parametrize(("window", "dtype"), [(0, torch.float32), (50, DTYPES[-1])], ids=str)
def test_scale_soft_cap_and_sinks(window, dtype):
    assert matches_twin(triton_attention(HEADS, dtype), HEADS, dtype, window, plain=False)


@pytest.mark.parametrize("window", [0, 40])
def test_starts_that_are_too_high_for_drafts_in_flight(window):
    backend, entries = triton_attention(HEADS, torch.float32), [(70, 1), (300, 16), (54, 4), (0, 1)]
    assert matches_twin(backend, HEADS, torch.float32, window, entries, slack=15)


@pytest.mark.parametrize("window", [0, 40])
def test_drafts_after_a_short_context_need_no_wide_tile(window):
    backend = triton_attention(HEADS, torch.float32, 64, processors=16)
    entries = [(300, 16), (70, 1), (54, 9)]
    assert matches_twin(backend, HEADS, torch.float32, window, entries, padding=6, slack=15)
    starts, counts = np.array(entries, np.int32).T
    for depth, wide in [(0, False), (30_000, True)]:
        layout = Layout(np.arange(3, dtype=np.int32), starts + depth, counts, 32)
        check_cover(backend.tiler, layout, *(tables := backend.tiler.cut(layout)))
        assert bool(len(tables[1])) == wide


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cache_in_eight_bits(dtype):
    assert matches_twin(triton_attention(HEADS, dtype), HEADS, dtype, int8=True)


@pytest.mark.parametrize("ops", [triton_ops, TorchOps])
def test_eight_bit_keys_are_within_half_a_step_and_keep_nan(ops):
    slots = torch.arange(5, dtype=torch.int32, device=DEVICE) * 7
    qkv = torch.randn(5, 8, 32, device=DEVICE) * torch.logspace(-3, 3, 8, device=DEVICE)[:, None]
    qkv[1], qkv[2, 7, 3] = 0, torch.nan
    rope, results = torch.rand(32, 32, device=DEVICE), []
    for int8 in (False, True):
        (cache,) = paging.empty_caches(1, 2, HEADS, qkv, int8)
        ops().rope_and_cache(qkv.flatten(1), None, rope, Inputs(slots, slots, slots), cache)
        rows = (slots // 16 * 32 + slots % 16)[:, None] + slots.new_tensor([0, 16])
        results.append(torch.stack(paging.read(cache, rows, torch.float32)))
    exact, rounded = results
    steps = ((rounded - exact).abs().amax(3) / exact.abs().amax(3).clamp(min=1e-9) * 127).flatten()
    assert steps.isnan().sum() == 1 and 0.3 < steps.nan_to_num().max() < 0.51
    assert rounded[1, 2, 1].isnan().all()


def test_the_check_catches_a_backend_that_ignores_the_window():
    class Careless:
        def prepare(self, layout):
            return triton_attention(HEADS, torch.float32).prepare(replace(layout, window=0))

    assert not matches_twin(Careless(), HEADS, torch.float32, window=50)


@pytest.mark.parametrize("seed", range(30))
def test_tiles_cover_each_visible_key_once_within_the_workspace(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 64))
    tiler = triton_attention(Heads(8, 2, 16), torch.float32, 64, processors=100).tiler
    starts = rng.integers(512, 2 ** rng.integers(10, 17), size, dtype=np.int32)
    counts = rng.choice(np.array([1, 1, 1, 1, 3, 70], np.int32), size)
    shared = [(0, size, 256), (0, size // 2 + 1, 512)][: seed % 3]
    layout = Layout(np.arange(size, dtype=np.int32), starts, counts, int(counts.sum()), shared)
    check_cover(tiler, layout, *tiler.cut(layout))
    steady = SteadyTiler(tiler)
    for step in range(18 * (seed < 6)):
        decoding = Layout(layout.rows, starts + step, counts * 0 + 1, size, shared)
        check_cover(tiler, decoding, *steady.cut(decoding))


def test_a_full_batch_that_is_padded_has_the_shapes_of_a_graph():
    backend, rows = triton_attention(HEADS, torch.float32, 100), np.arange(100, dtype=np.int32)
    tables, _ = backend.prepare(Layout(rows, rows, rows * 0 + 1, 112))
    captured = [[table.shape for table in blank.tables] for blank in backend.blanks(112, 0)]
    assert [table.shape for table in tables] in captured


def check_cover(tiler, layout, narrow, wide, places):
    tiles = np.concatenate([narrow, wide])
    spans = zip(layout.starts, layout.starts + layout.counts, strict=True)
    for token, position in enumerate(np.concatenate([np.arange(*span) for span in spans])):
        own = tiles[(tiles[:, FIRST] <= token) & (token < tiles[:, FIRST] + tiles[:, COUNT])]
        assert sorted(own[:, PART]) == (list(range(places[token, 1])) or [-1])
        own = own[own[:, START] < own[:, STOP]]
        own = own[own[:, START].argsort()]
        assert [0, *own[:-1, STOP]] == list(own[:, START]) and own[-1, STOP] > position
    assert places[:, 1].sum() <= tiler.slots


def test_pages_past_two_to_the_31_elements():
    """The pool is never touched below its last page, so on the CPU it costs no memory."""
    heads, dtype = Heads(2, 2, 64), torch.float16
    last = 2**31 // (heads.kv * PAGE_SIZE * heads.size) + 5
    cache = LayerCache(*torch.empty(2, last + 1, 2, PAGE_SIZE, 64, dtype=dtype, device=DEVICE))
    positions = torch.arange(9, dtype=torch.int32, device=DEVICE)
    qkv, rope = torch.randn(9, 6 * 64, device=DEVICE).to(dtype), torch.rand(9, 64, device=DEVICE)
    inputs = Inputs(positions, positions, last * PAGE_SIZE + positions)
    queries = triton_ops().rope_and_cache(qkv, None, rope, inputs, cache)
    layout = Layout(*np.array([[0], [0], [9]], np.int32), 9)
    tables, bind = triton_attention(heads, dtype).prepare(layout)
    pages = positions.new_full((1, 16), last)
    out = bind([torch.from_numpy(t).to(DEVICE) for t in tables], positions, pages)(
        queries, cache, Softmax()
    )

    small = LayerCache(*qkv.new_zeros(2, 1, 2, PAGE_SIZE, 64))
    q = TorchOps().rope_and_cache(qkv, None, rope, Inputs(positions, positions, positions), small)
    expected = plain_attention(q, *(half[0, :, :9].transpose(0, 1) for half in small[:2]), 0)
    torch.testing.assert_close(out, expected.flatten(1), atol=5e-3, rtol=5e-3)


def plain_attention(q, k, v, window):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    key = torch.arange(len(k), device=q.device)
    distance = key[len(k) - len(q) :, None] - key
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
    scores[:, (distance < 0) | (distance >= (window or len(k)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)


@pytest.fixture
def flash_attn(monkeypatch):
    """Stands in for the package, with its argument order and its inclusive window."""
    package, interface = ModuleType("flash_attn"), ModuleType("flash_attn.flash_attn_interface")
    interface.USE_TRITON_ROCM, package.calls = False, []

    def varlen(q, k, v, q_at, k_at, q_max, k_max, *, softmax_scale, causal, window_size):
        assert softmax_scale is None and causal and q_at.dtype == k_at.dtype == torch.int32
        assert (q_at.diff().max(), k_at.diff().max()) == (q_max, k_max)
        package.calls.append(q_at.diff().tolist())
        parts = (x.split(at.diff().tolist()) for x, at in [(q, q_at), (k, k_at), (v, k_at)])
        return torch.cat(
            [plain_attention(*x, window_size[0] + 1) for x in zip(*parts, strict=True)]
        )

    package.flash_attn_varlen_func, package.interface = varlen, interface
    for module in (package, interface):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return package


@pytest.mark.parametrize(("window", "max_keys", "taken"), [(0, 999, [37, 130]), (40, 99, [37])])
def test_flash_attn_takes_the_prompts_on_rocm(flash_attn, window, max_keys, taken):
    varlen, _ = choose_flash("auto", True, HEADS, torch.float16, bool(window))
    backend = FlashAttention(HEADS, varlen, triton_attention(HEADS, torch.float16), max_keys)
    assert matches_twin(backend, HEADS, torch.float16, window)
    assert flash_attn.calls == [taken]


def test_flash_attn_is_passed_over_with_a_reason(flash_attn, monkeypatch):
    def reason(heads=HEADS, dtype=torch.float16, windows=False, plain=True):
        choice = choose_flash("auto", True, heads, dtype, windows, plain)
        assert choice.varlen is None
        return choice.reason

    assert "sinks" in reason(plain=False)
    assert "float32" in reason(dtype=torch.float32)
    assert "size 512" in reason(heads=Heads(1, 1, 512))
    flash_attn.interface.USE_TRITON_ROCM = True
    assert "sliding windows" in reason(windows=True)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert "cannot be imported" in reason()


@needs_gpu
@pytest.mark.parametrize("window", [0, 50])
def test_the_flash_route_through_torchs_kernel(window):
    heads, calls = Heads(8, 2, 128), []

    def varlen(*args):
        calls.append(len(args[0]))
        return torch_varlen(*args)

    backend = FlashAttention(heads, varlen, triton_attention(heads, torch.bfloat16), 4096)
    assert matches_twin(backend, heads, torch.bfloat16, window)
    assert calls == [37 + 130]
