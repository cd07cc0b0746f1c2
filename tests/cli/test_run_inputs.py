"""`startile run`: the files that it reads, and how their arrays are named."""

import os
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from oracle import DTYPES, assert_accurate, random_qkv
from runs import assert_same_as_the_function, load_out, save, save_qkv
from startile.cli import main


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out"])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_every_format_to_every_format(source, output, dtype):
    q, k, v = save_qkv(source, dtype=dtype)
    assert main(["run", source, "-o", output, "--causal"]) == 0
    assert_accurate(load_out(output, dtype), None, q, k, v, causal=True)
    assert set(os.listdir()) == {source, output}
    if os.path.isfile(output):
        open("usual", "x").close()
        assert os.stat(output).st_mode == os.stat("usual").st_mode


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
@pytest.mark.parametrize("names", ["Q K V", "query key value", "QUERY Key v"])
def test_other_names_and_bystanders(source, names, capsys):
    arrays = random_qkv()
    save(source, **dict(zip(names.split(), arrays, strict=True)), tokens=np.arange(3))
    assert main(["run", source, "-o", "out.npz"]) == 0
    assert_accurate(load_out("out.npz", "f4"), None, *arrays)
    assert capsys.readouterr().err.endswith("are ignored: tokens\n")


def test_files_saved_in_other_ways():
    q, k, v = random_qkv()
    odd = {"q": np.asfortranarray(q), "k": k.astype(">f4"), "v": v}
    np.savez_compressed("packed.npz", **odd, notes=np.array([{"never": "read"}]))
    os.rename("packed.npz", "packed.bin")
    save("a folder é", **odd)
    tensors = {"q": torch.from_numpy(q), "k": torch.from_numpy(k), "v": torch.from_numpy(v)}
    safetensors.torch.save_file(tensors, "torch.safetensors", metadata={"format": "pt"})
    for source in ("packed.bin", "a folder é", "torch.safetensors"):
        assert main(["run", source, "-o", "OUT.NPZ"]) == 0
        assert_accurate(np.load("OUT.NPZ")["out"], None, q, k, v)


@pytest.mark.parametrize("spelling", ["{}", "files/{}.npy", "files:{}", "files.npz:{}"])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_arrays_by_name_and_by_file(source, spelling, capsys):
    q, k, v = random_qkv(batch=2, queries=9)
    rng = np.random.default_rng(0)
    arrays = {
        "mask": rng.random((2, 1, 9, 9)) < 0.7,
        "bias": rng.standard_normal((1, 2, 9, 9)).astype(ml_dtypes.bfloat16),
        "kv_lens": np.array([5, 7], np.int32),
        "q_offset": np.array([-1, 2]),
        "alibi": np.array([0.5, 0.25]),
        "sinks": np.array([1, -1], np.float16),
    }
    save("files", **arrays)
    save("files.npz", **arrays)
    save(source, q=q, k=k, v=v, **(arrays if spelling == "{}" else {}))
    flags = " ".join(f"--{name.replace('_', '-')} {spelling.format(name)}" for name in arrays)
    assert_same_as_the_function(source, flags, q, k, v, **arrays)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_truncated_files(refused, source):
    save_qkv(source)
    file = "in/k.npy" if source == "in" else source
    for size in (os.path.getsize(file) - 1, 700, 40, 12):
        os.truncate(file, size)
        refused(f"run {source} -o out.npz", "truncated")


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_damaged_headers_never_crash(source, capsys, tmp_path):
    save_qkv(source, queries=2, size=2)
    file, rng = tmp_path / ("in/q.npy" if source == "in" else source), np.random.default_rng(0)
    whole = np.frombuffer(file.read_bytes(), np.uint8)
    for _ in range(150):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        file.write_bytes(damaged.tobytes())
        assert main(["run", source, "-o", "out.npz"]) in (0, 2)


@pytest.mark.parametrize(
    "header",
    [
        "'descr': '<f4', 'shape': (2, 2), []: 1",
        "'descr': (), 'shape': (2, 2)",
        "'descr': '<f4', 'shape': (1000000000, 1000000000)",
    ],
)
def test_a_header_that_parses_and_is_wrong(refused, header):
    text = f"{{'fortran_order': False, {header}}}\n".encode()
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("q.npy", b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text)
    refused("run in.npz -o out.npz", "damaged")


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_pickles_are_refused_unopened(refused, tmp_path):
    objects = dict.fromkeys("qkv", np.array([Bomb()]))
    save("in.npz", **objects)
    save("in", **objects)
    (tmp_path / "plain.npz").write_bytes(pickle.dumps(Bomb()))
    torch.save({"q": Bomb()}, "model.pt")
    for source in ("in.npz", "in", "plain.npz", "model.pt"):
        refused(f"run {source} -o out.npz", "pickle")
    save_qkv("good.npz")
    os.rename("plain.npz", "plain.npy")
    for file in ("in/q.npy", "plain.npy"):
        refused(f"run good.npz -o out.npz --mask {file}", "pickle")


def test_wrong_contents(refused, tmp_path):
    q, k, v = random_qkv()
    save("two.npz", **{"q": q, "k": k, "\x1b[2J\nx": v})
    refused("run two.npz -o out.npz", "no array named v or value")
    save("twice.npz", q=q, Query=q, k=k, v=v)
    refused("run twice.npz -o out.npz", "more than one query")
    save("ints.safetensors", q=q.astype("i4"), k=k, v=v)
    refused("run ints.safetensors -o out.npz", "int32")
    eight_bit = {name: torch.zeros(2, 2, dtype=torch.float8_e5m2) for name in "qkv"}
    safetensors.torch.save_file(eight_bit, "fp8.safetensors")
    refused("run fp8.safetensors -o out.npz", "F8_E5M2")
    save("mixed", q=q.astype(ml_dtypes.bfloat16), k=k, v=v)
    refused("run mixed -o out.npz", "one dtype")
    refused("run mixed/q.npy -o out.npz", "holds one array")
    (tmp_path / "empty.npz").touch()
    refused("run empty.npz -o out.npz", "empty")


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_every_unread_array_is_named(source, capsys):
    q, k, v = random_qkv()
    others = ["attn_mask", "pad", "out", *(f"w{i}" for i in range(20))]
    save(source, q=q, k=k, v=v, keep=np.ones(33, bool), **dict.fromkeys(others, np.zeros(1)))
    assert_same_as_the_function(source, "--mask keep", q, k, v, mask=np.ones(33, bool))
    (line,) = capsys.readouterr().err.splitlines()
    assert sorted(line.partition("are ignored: ")[2].split(", ")) == sorted(others)


@pytest.mark.parametrize(
    ("source", "mask"), [("in", "in/mask.npy"), ("in", "./in:mask"), ("in.npz", "./in.npz:mask")]
)
def test_an_array_of_the_input_given_by_its_path_counts_as_read(source, mask, capsys):
    q, k, v = random_qkv()
    save(source, q=q, k=k, v=v, mask=(keep := np.tri(33, dtype=bool)))
    assert_same_as_the_function(source, f"--mask {mask}", q, k, v, mask=keep)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_the_user_says_which_arrays_are_q_k_and_v(source, refused):
    a, b, c = random_qkv()
    save(source, arr_0=a, Q=b, q=c, value=b)
    refused(f"run {source} -o out.npz", "Say which array is q with --q")
    refused(f"run {source} -o out.npz --q q", "Say which array is k with --k")
    np.save("other.npy", c)
    assert_same_as_the_function(source, "--q q --k arr_0", c, a, b)
    assert_same_as_the_function(source, "--query Q --key ARR_0 --value other.npy", b, a, c)


def test_q_k_and_v_from_one_of_several_layers_or_from_lone_files(refused):
    layers = [random_qkv(seed=seed) for seed in range(2)]
    named = {f"{i}/{name}": layers[i][j] for i in range(2) for j, name in enumerate("qkv")}
    save("in.safetensors", **named)
    refused("run in.safetensors -o out.npz --q q", "more than one q array, ['0/q', '1/q']")
    assert_same_as_the_function("in.safetensors", "--q 1/q --k 1/k --v 1/v", *layers[1])
    save("in", **dict(zip("qkv", layers[0], strict=True)))
    assert_same_as_the_function("in/q.npy", "--k in/k.npy --v in/v.npy", *layers[0])


@pytest.mark.parametrize("file", ["m.npz", "m.safetensors", "m", "1,2.npz", "./a:b.npz"])
@pytest.mark.parametrize(
    ("option", "array"),
    [
        ("mask", np.tri(9, dtype=bool)),
        ("bias", np.linspace(-1, 1, 9)),
        ("kv_lens", np.array([5, 7])),
        ("sinks", np.array([1.0, -1.0])),
    ],
    ids=["mask", "bias", "kv_lens", "sinks"],
)
def test_an_option_reads_a_file_that_holds_one_array(option, array, file):
    arrays = save_qkv(batch=2, queries=9)
    save(file, anything=array)
    flags = f"--{option.replace('_', '-')} {file}"
    assert_same_as_the_function("in.npz", flags, *arrays, **{option: array})


def test_numbers_go_before_names_and_names_before_files():
    q, k, v = random_qkv()
    save("in.npz", q=q, k=k, v=v, n=[3], **{"0.n": [4]})
    save("n", x=[6])
    save("5", x=[7])
    for text, length in {"n": 3, "0.n": 4, "5": 5, "./n": 6, "./5": 7}.items():
        assert_same_as_the_function("in.npz", f"--kv-lens {text}", q, k, v, kv_lens=[length])


@pytest.mark.parametrize("option", ["--mask", "--kv-lens", "--q"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("two.npz", "two.npz holds ['a', 'b']: choose one with two.npz:NAME"),
        ("two.npz:c", "two.npz has no array named c: it has ['a', 'b']"),
        ("none.npz", "none.npz holds no array"),
        ("absent.npz", "cannot read absent.npz: No such file"),
        ("../absent.safetensors:a", "cannot read ../absent.safetensors: No such file"),
        ("masks/absent", "in.npz has no array named masks/absent: it has ['q', 'k', 'v']. No file"),
        ("list.txt", "list.txt is not a .npy file"),
    ],
)
def test_a_file_that_gives_no_array_is_told_why(refused, option, text, message):
    save_qkv()
    save("two.npz", a=[1], b=[2])
    save("none.npz")
    Path("list.txt").write_text("5,7")
    refused(f"run in.npz -o out.npz {option} {text}", f"{option}: {message}")
