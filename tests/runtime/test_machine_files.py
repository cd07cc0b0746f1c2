"""Keys that a machine file has in the wrong table."""

import pytest

import startile
from startile.runtime.devices.machine import Machine

CPU = '[[device]]\nkind = "cpu"\nflops_per_second = 1e9\nbytes_per_second = 1e9\n'
LINK = "latency_seconds = 1e-6\nbytes_per_second = 1e9\n"
CARD = CPU.replace("cpu", "cuda") + 'memory_bytes = "1GiB"\n[device.link]\n' + LINK
NETWORK = "network = { latency_seconds = 1e-6, bytes_per_second = 1e9 }"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "machine.toml").write_text(text)
        return Machine.load(path)

    return load


@pytest.mark.parametrize(
    "line", ["nodes = 1", "format_version = 1", "task_overhead_seconds = 0", NETWORK]
)
@pytest.mark.parametrize(
    ("tables", "last"),
    [
        (CPU, "device"),
        (CPU + CARD, "link"),
        (CPU + '[[device]]\nchip = "ring-bank"\n', "device"),
    ],
    ids=["device", "link", "chip"],
)
def test_a_top_level_key_after_a_table_header_is_called_misplaced(load, tables, last, line):
    message = f"{line.split()[0]} is misplaced.* table {last}. Move it above the first"
    with pytest.raises(startile.FileError, match=message):
        load(tables + line)
    assert load(f"{line}\n{tables}").devices[0].kind == "cpu"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (f"nodes = 2\n{CPU}{NETWORK}", "network"),
        (f"[network]\n{LINK}nodes = 2\n{CPU}", "nodes"),
        (f"[network]\n{LINK}device = [{{ chip = 'ring-bank' }}]", "device"),
    ],
    ids=["network", "nodes", "device"],
)
def test_a_misplaced_key_is_not_called_missing(load, text, key):
    with pytest.raises(startile.FileError, match=f"toml: {key} is misplaced"):
        load(text)


def test_a_devices_key_after_its_links_header_is_called_misplaced(load):
    with pytest.raises(startile.FileError, match=r"device 2: watts is misplaced.*\[device.link\]"):
        load(CPU + CARD + "watts = 5")
    assert load(CPU + CARD.replace("[device.l", "watts = 5\n[device.l")).devices[1].watts == 5
