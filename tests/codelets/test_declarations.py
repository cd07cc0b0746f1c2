import numpy as np
import pytest

import startile
from calls import fenced
from oracle import random_qkv
from startile.codelets.contract import CONTRACTS
from startile.codelets.declarations import backward, decode, flash, merge
from startile.kernels.tile import FINAL_STATS, OPEN

SHAPES = {
    "q": (1, 4, 5, 8),
    "k": (1, 2, 6, 8),
    "v": (1, 2, 6, 3),
    "out": (1, 4, 5, 3),
    "stats": (1, 4, 5, 1),
}
ARGS = {"queries": 5, "keys": 6, "scale": 1.0, "high": 0}


def submit_flash(rt, args=ARGS, dtypes=(), table=None, mask=None, sequences=None, **shapes):
    handles = [
        rt.zeros(shape, dict(dtypes).get(name, "f4")) for name, shape in (SHAPES | shapes).items()
    ]
    table, mask, rows = ([] if x is None else [rt.register(x)] for x in (table, mask, sequences))
    return rt.submit(flash, *handles, table, mask, [], [], rows, args=args)


def test_any_one_wrong_length_is_refused_at_submission(rt):
    submit_flash(rt).wait()
    for name, shape in SHAPES.items():
        for axis in range(4):
            with pytest.raises(startile.ArgumentError, match="nothing can run flash"):
                submit_flash(rt, **{name: (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])})
        with pytest.raises(startile.ArgumentError, match="but its axes"):
            submit_flash(rt, **{name: shape[1:]})


@pytest.mark.parametrize(
    "wrong",
    [
        {"dtypes": {"stats": "f2"}},
        {"dtypes": {"k": "u1"}},
        {"dtypes": {"k": "i1"}},
        {"dtypes": {"v": "i4"}},
        {"dtypes": {"q": ">f4"}},
        {"args": {"scale": 1.0}},
        {"args": ARGS | {"high": 1 << 63}},
        {"args": ARGS | {"high": 0.5}},
        {"args": ARGS | {"segment": 0}},
        {"args": ARGS | {"keys": 7}},
        {"args": ARGS | {"diagonal": 0}},
        {"mask": np.ones((1, 2, 5, 6), bool)},
        {"mask": np.ones((5, 6), bool)},
        {"mask": np.ones((1, 4, 5, 6), "u1")},
        {"table": np.zeros((1, 1), "i2")},
        {"table": np.zeros((2, 1), "i8")},
        {"table": np.zeros((1, 0), "i8")},
        {"table": np.zeros((1, 1), "i8"), "args": ARGS | {"first_slot": 1}},
        {"table": np.zeros((1, 1), "i8"), "args": ARGS | {"first_slot": -1}},
        {"table": np.zeros((1, 1), "i8"), "args": ARGS | {"step": 2}},
        {"k": (1, 3, 6, 8), "v": (1, 3, 6, 3)},
        {"k": (1, 0, 6, 8), "v": (1, 0, 6, 3)},
    ],
)
def test_other_mismatches_are_refused(rt, wrong):
    with pytest.raises(startile.ArgumentError, match="nothing can run flash"):
        submit_flash(rt, **wrong)


@pytest.mark.parametrize("page", [-1, 1, 1 << 62])
def test_a_kernel_refuses_a_page_outside_its_pool(rt, page):
    """No check at submission can see what a handle will hold."""
    submit_flash(rt, table=np.array([[0]])).wait()
    submit_flash(rt, table=np.array([[page]]))
    with pytest.raises(startile.TaskError, match="page out of range"):
        rt.wait()


def test_a_growing_cache_shares_a_few_models(rt):
    q, k, v = random_qkv(queries=1, keys=512)
    for keys in range(65, 513):
        startile.attention(q, k[:, :, :keys], v[:, :, :keys], causal=True, q_offset="bottom_right")
    assert len({task.footprint for task in rt.trace.tasks}) == 3


def test_a_diagonal_tile_has_its_own_footprint_and_half_the_cost(rt):
    startile.attention(*random_qkv(heads=1, queries=128), causal=True, tile=(64, 64), fuse=False)
    costs = {task.cost["flops"]: task.footprint for task in rt.trace.tasks if task.codelet == "qk"}
    assert set(costs) == {2 * 8 * 64 * 64, 2 * 8 * 64 * 65 // 2}
    assert len(set(costs.values())) == 2


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([(1, 0, 1), (3, 200, 1)], (3, 200)),
        ([(3, 200, 1), (1, 0, 1)], (3, 200)),
        ([(0, -np.inf, 0), (0, -np.inf, 0)], (0, -np.inf)),
        ([(0, -np.inf, 0), (3, -500, 1)], (3, -500)),
    ],
)
def test_merging_far_apart_and_empty_states(rt, states, expected):
    """Each state is (partial output, max, sum)."""
    state = np.array([(*one, 0, 0) for one in states], np.float32).reshape(2, 1, 1, 1, 5)
    both, out, lse = rt.register(state), rt.empty((1, 1, 1, 1), "f4"), rt.empty((1, 1, 1, 1), "f4")
    rt.submit(merge, both[..., :1], both[..., 1:], out, lse, [])
    assert (out.read().item(), lse.read().item()) == expected


ROWS = np.array([[7, 2, 9, 4, -OPEN, OPEN, 0, 0], [9, 3, 13, 2, -OPEN, OPEN, 0, 0]])
"""Two packed sequences that fill SHAPES."""


def submit_ragged(rt, rows, **others):
    return submit_flash(rt, {"pairs": 14}, sequences=rows, **others)


@pytest.mark.parametrize(
    "wrong",
    [
        {"rows": ROWS[:0]},
        {"rows": ROWS[:, :-1]},
        {"rows": ROWS, **{name: (3, *shape[1:]) for name, shape in SHAPES.items()}},
        {"rows": ROWS, "mask": np.ones((2, 3, 3, 4), bool)},
    ],
)
def test_a_ragged_task_of_the_wrong_shape_is_refused(rt, wrong):
    with pytest.raises(startile.ArgumentError, match="nothing can run flash"):
        submit_ragged(rt, **wrong)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "others",
    [
        {"mask": np.ones((2, 1, 2, 4), bool)},
        {"mask": np.ones((2, 1, 3, 3), bool)},
        {"table": np.zeros((1, 1), "i8")},
        {"table": np.zeros((2, 0), "i8")},
        {"table": np.zeros((0, 1), "i8"), "k": (0, 2, 6, 8), "v": (0, 2, 6, 3)},
    ],
)
def test_a_kernel_refuses_a_sequence_that_overruns_its_mask_or_its_pages(rt, others):
    submit_ragged(rt, ROWS, mask=np.ones((2, 1, 3, 4), bool), table=np.zeros((2, 1), "i8")).wait()
    with pytest.raises(startile.TaskError, match="lies outside its operands"):
        submit_ragged(rt, ROWS, **others).wait()


@pytest.mark.cpu_only
@pytest.mark.parametrize("codelet", [flash, decode, backward], ids=lambda codelet: codelet.name)
def test_no_table_of_sequences_takes_a_kernel_outside_its_arrays(codelet):
    """A page that faults lies at one end of each array."""
    rng, statuses = np.random.default_rng(0), set()
    extremes = [-(2**63), -OPEN - 1, -1, 0, 1, 2, 3, 5, 7, 12, OPEN, 2**63 - 1]
    contract = CONTRACTS[codelet.name]
    lengths = dict(zip("bhgqkdes", (1, 4, 2, 5, 6, 8, 3, FINAL_STATS), strict=True))
    for at_end in (True, False):
        operands = [
            [] if o.optional else fenced([*map(lengths.get, o.axes)], "f4", at_end, False)
            for o in contract.operands[:-1]
        ]
        dtypes = [() if type(x) is list else x.dtype for x in operands]
        kernel = contract.compile((*dtypes, (ROWS.dtype,)), None)
        for _ in range(500):
            rows = np.where(rng.random(ROWS.shape) < 0.15, rng.choice(extremes, ROWS.shape), ROWS)
            try:
                statuses.add(kernel(*operands, [rows]))
            except IndexError as error:
                statuses.add(str(error))
    assert statuses == {None, f"a sequence of the {codelet.name} kernel lies outside its operands"}
