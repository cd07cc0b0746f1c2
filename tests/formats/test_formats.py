"""A file of each released version of each stored format, which must open for ever. Never edit one:
when a format changes, add another."""

import shutil
from pathlib import Path

import pytest

import startile
from startile.runtime.devices import machine
from startile.runtime.devices.photonic import description
from startile.runtime.models import store

HERE = Path(__file__).parent


def every_version(pattern, module, first=1):
    names = [pattern.format(number) for number in range(first, module.FORMAT_VERSION + 1)]
    return pytest.mark.parametrize("name", names)


@every_version("models-{}.sqlite", store, first=2)
def test_a_stored_model_still_predicts(name, tmp_path):
    shutil.copy(HERE / name, tmp_path / "models.sqlite")
    nothing = startile.Codelet("nothing", ())
    nothing.implementation("cpu", name="nothing", version="1")(lambda: None)
    cpu = startile.Device("old", "cpu", "a made-up CPU", 1, 1e9, 1e9)
    with startile.Runtime(cpu=0, devices=[cpu], clock="virtual", home=tmp_path) as rt:
        rt.submit(nothing)
    assert rt.trace.tasks[0].predicted == 0.5
    assert [model.runs for model in store.Store(tmp_path).read()] == [7]
    assert store.Store(tmp_path).read_links() == {"disk": startile.Link(1e-4, 2e9)}


@every_version("machine-{}.toml", machine)
def test_a_machine_file(name):
    described = machine.Machine.load(HERE / name)
    assert described.overhead_seconds == 20e-6
    assert len(described.devices) == 6
    cpu, _, gpu = described.devices[3:]
    assert (cpu.name, cpu.workers, cpu.watts, cpu.idle_watts) == ("node1/cpu", 4, 8, 1)
    assert (cpu.link, gpu.link) == (startile.Link(2e-6, 25e9), startile.Link(10e-6, 20e9))
    assert (gpu.name, gpu.kind, gpu.model) == ("node1/gpu1", "cuda", "a made-up GPU")
    assert (gpu.memory_bytes, gpu.stand_in, gpu.features) == (16 << 30, "cpu", ("sm_90",))


@every_version("chip-{}.toml", description)
def test_a_chip_file_that_gives_every_key(name):
    chip = description.load(HERE / name)
    assert (chip.name, chip.core.rows, chip.core.clock, chip.core.adc_bits) == ("whole", 12, 5e9, 4)
    assert (chip.optics.wavelength, chip.coupler.coupler_gap) == (1550e-9, 200e-9)
    assert chip.costs.adc_energy == 1.48e-12


@every_version("chip-on-a-base-{}.toml", description)
def test_a_chip_file_that_changes_a_preset(name):
    chip = description.load(HERE / name)
    assert (chip.name, chip.core.rows, chip.core.clock, chip.core.adc_bits) == ("bench", 12, 4e9, 6)
    assert (chip.costs.adc_energy, chip.costs.idle_power) == (1.1e-12, 2)
    assert chip.sources["adc_energy"].text == "a test chip"
    assert chip.sources["idle_power"].is_assumption
