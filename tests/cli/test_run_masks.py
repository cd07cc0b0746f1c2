"""`startile run`: which axes a mask, a bias or a padding mask has."""

import itertools

import numpy as np
import pytest

from oracle import assert_accurate, random_qkv
from runs import load_out, save
from startile.cli import main

PADDING = np.array([[0, 0, 1], [1, 1, 1], [1, 1, 0]])
"""Three sequences of three keys: padded on the left, not at all, and on the right."""
KEEP = PADDING.astype(bool)[:, None, None]


def cube():
    """Batch, heads, queries and keys are all 3, so no shape tells one axis from another."""
    return random_qkv(batch=3, heads=3, queries=3)


def run(flags, q, k, v, **arrays):
    save("in.npz", q=q, k=k, v=v, **arrays)
    assert main(["run", "in.npz", "-o", "out.npz", "--lse", *flags.split()]) == 0
    return load_out("out.npz", "f4"), load_out("out.npz", "f4", "lse")


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", ">i8"])
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_padding_mask_hides_keys_of_each_sequence(layout, dtype):
    results = run(f"--padding-mask p --layout {layout}", *cube(), p=PADDING.astype(dtype))
    assert_accurate(*results, *cube(), layout=layout, mask=KEEP)


@pytest.mark.parametrize("others", ["", "mask", "bias", "mask bias"])
def test_a_padding_mask_combines_and_hides_even_nan(others):
    q, k, v = cube()
    k[0, :, :2] = v[2, :, 2] = np.nan
    arrays = {"mask": np.tri(3, dtype=bool)[None, None], "bias": np.arange(3, dtype="f4")}
    given = {name: arrays[name] for name in others.split()}
    flags = "".join(f" --{name} {name}" for name in given)
    results = run(f"--padding-mask p{flags}", q, k, v, p=PADDING, **given)
    assert_accurate(*results, *cube(), **given | {"mask": KEEP & given.get("mask", True)})


@pytest.mark.parametrize("padding", [PADDING[0], PADDING[:1]], ids=["1-D", "2-D"])
@pytest.mark.parametrize(("layout", "index"), [("bhld", 0), ("bhld", (0, 0)), ("blhd", 0)])
def test_a_padding_mask_of_one_sequence_with_no_batch_axis(layout, index, padding):
    q, k, v = (x[index] for x in cube())
    results = run(f"--padding-mask p --layout {layout}", q, k, v, p=padding)
    assert_accurate(*results, q, k, v, layout=layout, mask=KEEP[0, 0, 0])


def test_a_padding_mask_of_a_batch_with_no_heads_axis(refused):
    q, k, v = (x[:, 0] for x in cube())
    assert_accurate(*run("--padding-mask p", q, k, v, p=PADDING), q, k, v, mask=KEEP[:, 0])
    refused("run in.npz -o out --mask p", "could be (batch, keys) or (queries, keys)")


def test_a_padding_mask_of_packed_sequences(refused):
    q, k, v = (x[0].swapaxes(0, 1) for x in random_qkv(queries=5))
    padding, flags = np.array([[0, 1, 0], [1, 0, 1]]), "--layout thd --cu-seqlens 0,2,5"
    results = run(f"{flags} --padding-mask p", q, k, v, p=padding)
    options = {"cu_seqlens": ([0, 2, 5],) * 2, "mask": padding[:, None, None] == 1}
    assert_accurate(*results, q, k, v, layout="thd", **options)
    np.save("left.npy", [[0, 1, 1], [1, 1, 1]])
    message = "keeps key 2 of sequence 0, which is past its end"
    refused(f"run in.npz -o out {flags} --padding-mask left.npy", message)


@pytest.mark.parametrize("columns", [3, 4])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_a_padding_mask_may_stop_after_the_last_valid_key(paged, columns):
    q, k, v = random_qkv(batch=3, queries=3, keys=2 if paged else 4)
    table, wide = np.array([[2, 0], [1, 2], [0, 1]]), np.pad(PADDING, ((0, 0), (0, 1)))
    flags = "--padding-mask p --kv-lens 3,3,2" + " --page-table table" * paged
    results = run(flags, q, k, v, p=wide[:, :columns], table=table)
    options = {"kv_lens": [3, 3, 2], "page_table": table if paged else None}
    assert_accurate(*results, q, k, v, mask=wide[:, None, None] == 1, **options)


@pytest.mark.parametrize(
    ("padding", "message"),
    [
        (PADDING * -1e9, "booleans or integers, not float64"),
        (PADDING * 101, "only 0 and 1, and it has 101"),
        (PADDING[:2], "is (2, 3), and must be (batch, keys) = (3, 3)"),
        (PADDING[0], "is (3,), and must be (batch, keys)"),
        (KEEP, "is (3, 1, 1, 3), and must be (batch, keys)"),
        (PADDING[:, :1], "must have 3 columns"),
        (np.ones((3, 4), bool), "must have 3 columns"),
    ],
    ids=range(7),
)
def test_a_bad_padding_mask(refused, padding, message):
    save("in.npz", **dict(zip("qkv", cube(), strict=True)), p=padding)
    refused("run in.npz -o out --padding-mask p", message)


def operand(name, shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return values > -0.5 if name == "mask" else values


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("axes", ["qk", "bk", "kq", "hqk", "bqk", "bqhk", "h"])
def test_named_axes_say_what_an_array_means(name, axes):
    array, whole = operand(name, (3,) * len(axes)), operand(name, (3,) * 4)
    for index in itertools.product(range(3), repeat=4):
        whole[index] = array[tuple(index["bhqk".index(axis)] for axis in axes)]
    results = run(f"--{name} x --{name}-axes {axes}", *cube(), x=array)
    assert_accurate(*results, *cube(), **{name: whole})


@pytest.mark.parametrize(
    ("name", "shape", "meaning", "first", "second"),
    [
        ("mask", (3, 3), "(queries, keys)", "give it as --padding-mask", "qk"),
        ("bias", (3, 3), "(queries, keys)", "add --bias-axes bk", "qk"),
        (
            "mask",
            (3, 3, 3),
            "(heads, queries, keys)",
            "add --mask-axes bqk",
            "hqk",
        ),
        (
            "bias",
            (3, 1, 3),
            "(heads, queries, keys)",
            "add --bias-axes bqk",
            "hqk",
        ),
    ],
)
def test_a_shape_with_two_meanings_is_refused(refused, name, shape, meaning, first, second):
    save("in.npz", **dict(zip("qkv", cube(), strict=True)), x=operand(name, shape))
    fixes = f"{first} for the first, or add --{name}-axes {second} for the second"
    refused(f"run in.npz -o out --{name} x", f"keys) or {meaning}: {fixes}")


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("shape", [(), (5,), (1, 5), (4, 5), (3, 4, 5), (1, 4, 5), (2, 1, 1, 5)])
def test_a_shape_with_one_meaning_broadcasts(name, shape):
    arrays, array = random_qkv(batch=2, heads=3, queries=4, keys=5), np.array(operand(name, shape))
    assert_accurate(*run(f"--{name} x", *arrays, x=array), *arrays, **{name: array})


@pytest.mark.parametrize(
    ("flags", "shape", "message"),
    [
        ("--mask x", (2, 5), "for (batch, keys), give it as --padding-mask"),
        ("--mask x", (2, 4, 5), "for (batch, queries, keys), add --mask-axes bqk"),
        (
            "--mask x",
            (1,) * 5,
            "broadcast to (batch, heads, queries, keys) = (2, 3, 4, 5)",
        ),
        ("--mask x --mask-axes bk", (4, 5), "does not broadcast to (batch, keys) = (2, 5)"),
        ("--mask x --mask-axes kk", (4, 5), "letters b, h, q and k"),
        ("--mask x --mask-axes ld", (4, 5), "letters b, h, q and k"),
        ("--mask x --mask-axes hqk", (4, 5), "letters b, h, q and k"),
        ("--mask-axes qk", (), "no effect without --mask"),
        ("--bias-axes qk", (), "no effect without --bias"),
        ("--mask f --bias f --padding-mask x", (2, 5), "mask must be boolean"),
    ],
)
def test_axes_that_do_not_fit(refused, flags, shape, message):
    q, k, v = random_qkv(batch=2, heads=3, queries=4, keys=5)
    save("in.npz", q=q, k=k, v=v, x=np.ones(shape, bool), f=np.ones(5))
    refused(f"run in.npz -o out {flags}", message)
