"""What one attention call costs on a photonic chip, on this machine's CPU and on a GPU.

All three get the same Gaussian float16 arrays in host memory, and leave their result there. The
chip and the GPU are modelled, on the virtual clock, beside the same host and behind the same link.
Only the CPU's time and the chip's error are measured. The modelled figures use no stored timings,
so a sweep repeats them exactly.
"""

import json
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from startile import Device, Photonic, Runtime, attention
from startile.codelets.cuda.implementations import SPEEDUPS
from startile.kernels.photonic.chip import Chip
from startile.kernels.photonic.estimate import laser_watts
from startile.runtime import spent
from startile.runtime.devices.cores import usable_cores
from startile.runtime.devices.cpu import cpu_device
from startile.runtime.devices.photonic.device import prices_of
from startile.runtime.trace.records import TaskRecord

SAMPLED_QUERIES = 512
"""Simulating a call is far slower than computing it, so one pass's error is that of a sample."""

CPU_RUNS = 3

GPU_FLOPS_PER_SECOND = {False: 370e12, True: 335e12}
"""By `causal`. FlashAttention-2's forward pass on an H100, as its repository reports it for
float16, 16k tokens and head size 128. Taking it for smaller calls favours the GPU."""

GPU_WATTS, GPU_IDLE_WATTS, GPU_BYTES_PER_SECOND = 700.0, 70.0, 3e12
"""Assumptions: an H100's power limit, a tenth of that, and about the rate of its memory."""

_PRODUCTS = ("qk", "pv", "flash", "decode")


@dataclass(frozen=True, slots=True)
class Sweep:
    chip: str
    lengths: tuple[int, ...]
    """In rising order."""
    bits: tuple[int | None, ...]
    """None keeps the chip's own widths."""
    links: tuple[str, ...]
    heads: int
    head_size: int
    causal: bool
    tolerance: float | None
    """With one, the scheduler shares the call with the CPU. Without, every product is optical."""
    seed: int


class Setup(NamedTuple):
    """What runs the call: one curve against length."""

    device: Literal["cpu", "gpu", "photonic"]
    link: str | None = None
    bits: str | None = None


class Point(NamedTuple):
    setup: Setup
    length: int
    seconds: float
    joules: float
    error: float | None = None
    """Relative L2, against the CPU's result."""
    optical_share: float | None = None


class Laser(NamedTuple):
    bits: str
    loss_db: float
    """The optical loss from laser to detector, including that of the coupler."""
    watts: float
    """The electrical power that the laser draws to make up `loss_db` with every core lit."""


class Comparison(NamedTuple):
    """One setup of the chip against one rival, in latency or in energy."""

    chip: Setup
    rival: Setup
    quantity: Literal["latency", "energy"]
    wins: tuple[int, ...]
    """The lengths at which the chip did some of the work, and took less time or energy than the
    rival."""
    crossover: int | None
    """The shortest swept length from which the chip wins at every longer one."""


def host() -> Device:
    """This machine's CPU, with the power that is assumed for it."""
    return cpu_device(usable_cores(), has_power=True)


def build_chips(sweep: Sweep) -> dict[Setup, Photonic]:
    chips = {}
    for bits in sweep.bits:
        widths: dict[str, Any] = {} if bits is None else {"bits": bits}
        for link in sweep.links:
            chip = Photonic(sweep.chip, seed=sweep.seed, link=link, **widths)
            chips[Setup("photonic", link, widths_of(chip.chip))] = chip
    return chips


def widths_of(chip: Chip) -> str:
    """A chip's bit widths: one number if all agree, or else "input/weight/readout"."""
    widths = chip.core.input_bits, chip.core.weight_bits, chip.core.adc_bits
    return "/".join(map(str, widths[:1] if len(set(widths)) == 1 else widths))


def laser_of(chip: Photonic) -> Laser:
    core, coupler_db = chip.chip.core, prices_of(chip).couplers_loss_db
    watts = core.tiles * core.cores * laser_watts(chip.chip, coupler_db)
    return Laser(widths_of(chip.chip), chip.chip.loss_db + coupler_db, watts)


def points(sweep: Sweep, chips: dict[Setup, Photonic]) -> Iterator[Point]:
    """For each length: the CPU, the GPU behind each link, and each setup of the chip."""
    gpus = {Setup("gpu", s.link): _gpu_like(chip, sweep.causal) for s, chip in chips.items()}
    for length in sweep.lengths:
        problem = _Problem(sweep, length)
        seconds, exact = problem.time_on_cpu()
        cpu = host()
        yield Point(Setup("cpu"), length, seconds, seconds * cpu.workers * (cpu.watts or 0.0))
        for setup, gpu in gpus.items():
            yield Point(setup, length, *problem.price(gpu))

        errors: dict[str | None, float] = {}  # By bits, since the link has no part in them.
        for setup, chip in chips.items():
            if sweep.tolerance is None:
                if setup.bits not in errors:
                    errors[setup.bits] = problem.sample_error(chip, exact)
                yield Point(setup, length, *problem.price(chip), errors[setup.bits])
            else:
                yield Point(setup, length, *problem.share(chip, exact))


def curves(found: Iterable[Point]) -> dict[Setup, list[Point]]:
    by_setup: dict[Setup, list[Point]] = {}
    for point in found:
        by_setup.setdefault(point.setup, []).append(point)
    return by_setup


def comparisons(found: Iterable[Point]) -> Iterator[Comparison]:
    by_setup = curves(found)
    for chip in (setup for setup in by_setup if setup.device == "photonic"):
        for rival in (Setup("cpu"), Setup("gpu", chip.link)):
            pairs = zip(by_setup[chip], by_setup[rival], strict=True)
            rounds = [(ours, theirs) for ours, theirs in pairs if ours.optical_share != 0]
            faster = tuple(a.length for a, b in rounds if a.seconds < b.seconds)
            thriftier = tuple(a.length for a, b in rounds if a.joules < b.joules)
            lengths = [point.length for point in by_setup[chip]]
            yield Comparison(chip, rival, "latency", faster, _crossover(lengths, faster))
            yield Comparison(chip, rival, "energy", thriftier, _crossover(lengths, thriftier))


def optical_share(tasks: Sequence[TaskRecord]) -> float:
    """The fraction of a call's product flops that ran optically, in tiles that were not redone."""

    def query_tile(task: TaskRecord) -> str:
        where = json.loads(task.tag or "{}")
        return str([where.get(axis) for axis in ("batch", "heads", "queries")])

    redone = {query_tile(task) for task in tasks if task.notes.get("redone")}
    products = [task for task in tasks if task.codelet in _PRODUCTS]
    kept = [task for task in products if task.kind == "photonic" and query_tile(task) not in redone]
    optical, total = (sum(task.cost["flops"] for task in some) for some in (kept, products))
    return optical / total if optical else 0.0


def _crossover(lengths: Sequence[int], wins: Sequence[int]) -> int | None:
    last_loss = max(set(lengths) - set(wins), default=0)
    return min((length for length in wins if length > last_loss), default=None)


def _gpu_like(chip: Photonic, causal: bool) -> Device:
    """A GPU that is attached to the host as the chip is. Co-packaged, it pays for no link."""
    float32_rate = GPU_FLOPS_PER_SECOND[causal] / SPEEDUPS["float16"]
    return Device(
        "gpu", "cuda", "H100 (modelled)", 1, float32_rate, GPU_BYTES_PER_SECOND,
        memory_bytes=chip.memory_bytes, link=chip.link, watts=GPU_WATTS, idle_watts=GPU_IDLE_WATTS,
    )  # fmt: skip


class _Problem:
    """The arrays of one length, and the ways of running them."""

    def __init__(self, sweep: Sweep, length: int) -> None:
        shape = 3, 1, sweep.heads, length, sweep.head_size
        draws = np.random.default_rng([sweep.seed, length]).standard_normal(shape, np.float32)
        self._qkv, self._sweep = draws.astype(np.float16), sweep

    def time_on_cpu(self) -> tuple[float, np.ndarray]:
        q, k, v = self._qkv
        seconds = []
        with Runtime(devices=[]):
            for _ in range(1 + CPU_RUNS):
                start = time.perf_counter()
                out = attention(q, k, v, causal=self._sweep.causal)
                seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:]), out  # The first run compiles.

    def price(self, device: Device) -> tuple[float, float]:
        """The seconds and joules with every product on this device. Nothing is computed."""
        with _beside_host(device, compute=False) as runtime:
            q, k, v, out = map(runtime.register, (*self._qkv, np.empty_like(self._qkv[0])))
            attention(q, k, v, causal=self._sweep.causal, out=out, on=device.kind)
            runtime.wait()  # That brings the result home.
            return _spent(runtime)

    def sample_error(self, chip: Photonic, exact: np.ndarray) -> float:
        """The relative error of one optical pass, on evenly spread queries of the first head."""
        q, k, v = self._qkv[:, 0, 0]
        count = min(len(q), SAMPLED_QUERIES)
        rows = (2 * np.arange(count) + 1) * len(q) // (2 * count)
        mask = np.arange(len(k)) <= rows[:, None] if self._sweep.causal else None
        with _beside_host(chip):
            out = attention(q[rows], k, v, mask=mask, on="photonic")
        return _relative_error(out, exact[0, 0, rows])

    def share(self, chip: Photonic, exact: np.ndarray) -> tuple[float, float, float, float]:
        """The seconds, joules, error and optical share under the tolerance. Repeats and redone
        tiles depend on the data, so the whole call is simulated."""
        q, k, v = self._qkv
        with _beside_host(chip) as runtime:
            out = attention(q, k, v, causal=self._sweep.causal, tolerance=self._sweep.tolerance)
            seconds, joules = _spent(runtime)
        return seconds, joules, _relative_error(out, exact), optical_share(runtime.trace.tasks)


def _beside_host(device: Device, compute: bool = True) -> Runtime:
    return Runtime(0, [host(), device], clock="virtual", compute=compute, home=False)


def _spent(runtime: Runtime) -> tuple[float, float]:
    seconds, joules = spent(runtime)
    assert joules is not None, "every device here has a power"
    return seconds, joules


def _relative_error(out: np.ndarray, exact: np.ndarray) -> float:
    exact = exact.astype(np.float64)
    return float(np.linalg.norm(out - exact) / np.linalg.norm(exact))
