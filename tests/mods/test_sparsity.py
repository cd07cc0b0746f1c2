"""Block tables, the work that they spare, and indices out of range."""

import tracemalloc

import numpy as np
import pytest
import torch
from score_mods import assert_near, cases

import startile
from calls import fenced, sealed
from gpus import shared_gpu
from oracle import random_qkv
from startile._mods.tracing import trace_mods
from startile.codelets.options.mods import Mods
from startile.kernels.expressions.evaluation import Evaluator
from startile.kernels.expressions.sparsity import PARTIAL, table_of

GRID = (2, 2, 90, 101)
TIMES = np.sort(np.random.default_rng(0).random(101))
TIMES[50] = np.nan
MASKS = {name: case.mask_mod for name, case in cases(GRID).items() if case.mask_mod}
MASKS |= {
    "causal": lambda b, h, i, j: j <= i,
    "window": lambda b, h, i, j: (abs(i - j) < 20) | (j == 0),
    "chunks": lambda b, h, i, j: i // 16 == j // 16,
    "disc": lambda b, h, i, j: (i // 8 - j // 8) ** 2 + (i % 8 - j % 8) ** 2 <= 4,
    "times": lambda b, h, i, j: abs(TIMES[i] - TIMES[j]) < 0.2,
    "choice": lambda b, h, i, j: np.where(i < 40, j * (h - 1) > -30, np.maximum(i, j) != 95),
    "overflow": lambda b, h, i, j: i * 2**58 + j * 2**58 > 0,
}
EXACT = ("causal", "window", "chunks", "prefix", "strided")


@pytest.mark.parametrize("offsets", [[0], [0, -3]])
@pytest.mark.parametrize("name", MASKS)
def test_a_table_claims_only_what_is_true(name, offsets):
    trace_mods(None, options := {"mask_mod": MASKS[name]})
    mods, captured = Mods.of(options.pop("source"), None, False), [*options.values()]
    evaluator = Evaluator(mods.program, mods.args, captured, np.dtype(float))
    states = np.broadcast_to(table_of(evaluator, GRID, np.array(offsets), 8).states, (2, 2, 12, 13))
    b, h, i, j = np.ogrid[tuple(map(slice, GRID))]
    mask = np.broadcast_to(MASKS[name](b, h, i + np.array(offsets)[:, None, None, None], j), GRID)
    blocks = np.pad(mask, [(0, 0), (0, 0), (0, 6), (0, 3)], "edge").reshape(2, 2, 12, 8, 13, 8)
    truth = blocks.any((3, 5)).astype(int) + blocks.all((3, 5))
    assert ((states == truth) | (states == PARTIAL)).all()
    assert name not in EXACT or len(offsets) > 1 or (states == truth)[:, :, 1:-1, :-1].all()
    assert name in ("overflow", "strided") or (states != PARTIAL).any()


@pytest.mark.parametrize("fuse", [True, False])
def test_hidden_blocks_get_no_task(rt, fuse):
    inputs, how = random_qkv(heads=1, queries=1024), {"tile": (128, 128), "fuse": fuse}
    out, vjp = startile.attention_vjp(
        *inputs, mask_mod=lambda b, h, i, j: i // 128 == j // 128, **how
    )
    vjp(out)
    tasks = {name: summary.tasks for name, summary in rt.trace.summary(by="codelet").items()}
    assert tasks["flash" if fuse else "qk"] == tasks["backward"] == 8


def test_hidden_keys_are_never_read(rt):
    """Even between keys that one task reads."""
    q, k, v = random_qkv(heads=1, queries=40, keys=1536)
    keep = (np.arange(1536) < 384) | (np.arange(1536) >= 1152)
    guarded = [sealed(x, keep[None, None]) for x in (k, v)]
    found = startile.attention(q, *guarded, mask_mod=lambda b, h, i, j: keep[j])
    assert_near(found, startile.attention(q, k, v, mask=keep), 1e-6)
    assert len(rt.trace.tasks) == 2


def test_a_long_window_takes_linear_work_and_memory():
    x = np.zeros((1 << 19, 1), np.float32)
    with startile.Runtime(cpu=2, devices=[], home=False) as rt:
        startile.attention(x[:600], x[:600], x[:600], mask_mod=MASKS["window"])
        tracemalloc.start()
        startile.attention(x, x, x, mask_mod=MASKS["window"])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 200 * len(x)
    assert len(rt.trace.tasks) < 100


@pytest.mark.parametrize("how", ["fused", "staged", "gpu", "chip"])
@pytest.mark.parametrize("at_end", [True, False])
def test_an_index_out_of_range_raises_only_where_a_key_is_seen(how, at_end):
    table, inputs = fenced((20,), np.float32, at_end, False), random_qkv()
    devices = {"gpu": lambda: [shared_gpu()], "chip": lambda: [startile.Photonic("crossbar-8bit")]}
    on = {"gpu": "cuda", "chip": "photonic"}.get(how)

    def attend(**options):
        with startile.Runtime(
            devices=devices.get(how, list)(), clock="virtual" if how == "chip" else "wall"
        ):
            return startile.attention(*inputs, on=on, fuse=how != "staged" and "auto", **options)

    for index in (lambda i, j: j, lambda i, j: -1 - j, lambda i, j: i - j):
        for name, function in (
            ("score_mod", lambda s, b, h, i, j, index=index: s + table[index(i, j)]),
            ("mask_mod", lambda b, h, i, j, index=index: table[index(i, j)] == 0),
        ):
            with pytest.raises(startile.TaskError, match=f"{name} has an index out of range"):
                attend(**{name: function})
            i, j = np.ogrid[:33, :33]
            assert np.isfinite(attend(**{name: function}, mask=abs(index(i, j)) < 20)).all()


def test_other_faults(rt):
    nothing, huge = torch.zeros(0), torch.tensor([-(2**63)])
    for score_mod in (
        lambda s, b, h, i, j: s + i // j,
        lambda s, b, h, i, j: s + nothing[j],
        lambda s, b, h, i, j: s + huge[(s / 0).long()],
    ):
        with pytest.raises(startile.TaskError, match="or divides an integer by zero"):
            startile.attention(*random_qkv(), score_mod=score_mod)
    found = startile.attention(*random_qkv(), mask_mod=lambda b, h, i, j: huge[b] // (b - 1) < 0)
    assert_near(found, startile.attention(*random_qkv()), 1e-6)


def test_a_fault_in_a_block_that_looks_hidden_is_found(rt):
    short = np.zeros(300, bool)
    with pytest.raises(startile.TaskError, match="mask_mod has an index"):
        startile.attention(*random_qkv(queries=600), mask_mod=lambda b, h, i, j: short[j])
