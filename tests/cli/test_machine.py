"""`startile machine`."""

import json

import pytest

from startile.cli import main

LINK = "link = {latency_seconds = 0, bytes_per_second = 1}"
CPU = '[[device]]\nkind = "cpu"\nflops_per_second = 1e9\nbytes_per_second = 1e9\n'


def test_machine(capsys):
    assert main(["machine", "--json"]) == 0
    (cpu,) = json.loads(capsys.readouterr().out)["devices"]
    assert main(["machine"]) == 0
    assert cpu["model"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("workers = 0x" + "f" * 5000, "64-bit"),
        (f"name = '{'a' * 5000}'", "over 1,000 characters"),
        ("workers =\N{NO-BREAK SPACE}2", r"'workers =\xa02'"),
        ("name = ''", "empty"),
        ("name" + ".a" * 2000 + " = 1", "nested"),
        (
            f"memory_bytes = '{'9' * 400}GB'\n{LINK}",
            "size",
        ),
    ],
    ids=lambda text: text[:9],
)
def test_odd_values_in_a_machine_file(refused, tmp_path, line, message):
    (tmp_path / "machine.toml").write_text(CPU + line, "utf-8")
    refused("machine machine.toml", message)


@pytest.mark.parametrize(
    ("kind", "advice"), [("cdua", "cuda"), ("GPU", "cuda"), ("cup", "cpu"), ("tpu", None)]
)
def test_a_mistyped_kind_is_pointed_out(capsys, tmp_path, kind, advice):
    (tmp_path / "machine.toml").write_text(CPU.replace("cpu", kind))
    assert main(["machine", "machine.toml"]) == 0
    printed = capsys.readouterr()
    assert f"no implementation for the kind or stand_in of: {kind}" in printed.out
    assert f"did you mean {advice!r}" in printed.err if advice else not printed.err


@pytest.mark.parametrize("word", ["sm75", "SM_75", "sm-75", "sm_75", "small"])
def test_a_mistyped_gpu_generation_is_pointed_out(capsys, tmp_path, word):
    (tmp_path / "machine.toml").write_text(f"{CPU.replace('cpu', 'cuda')}features = ['{word}']")
    assert main(["machine", "machine.toml"]) == 0
    printed = capsys.readouterr().err
    assert not printed if word in ("sm_75", "small") else "did you mean 'sm_75'" in printed
