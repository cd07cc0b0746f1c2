"""The photonic implementations of `qk`, `softmax`, `pv` and `merge`, and their modelled costs.

They take a task only if its args have a `tolerance`, which is infinite if any error will do. The
effort is priced for Gaussian data. A task finds out what its own data needs, and reports that.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from startile.codelets.contract import CONTRACTS, Args, Contract, Dtypes, Shapes
from startile.kernels.cache import source_version
from startile.kernels.expressions.program import Program
from startile.kernels.photonic import products
from startile.kernels.photonic.accuracy import Quote
from startile.kernels.photonic.core import Effort
from startile.runtime import Codelet, Device, Photonic
from startile.runtime.devices.photonic.device import prices_of, simulator_of

if TYPE_CHECKING:
    from startile.kernels.photonic.prices import Price

SHARE = 0.45
"""Each product's share of the tolerance. Added in quadrature, two leave `verify` a margin."""

_MATMUL_SHARE = 0.55
_ELECTRONIC = ("softmax", "merge")
_USUAL_ROWS, _USUAL_KEYS, _MOST_USUAL_SIZE = 64, 256, 1024
_usual: weakref.WeakKeyDictionary[Photonic, dict[Any, Quote]] = weakref.WeakKeyDictionary()


def attach(codelet: Codelet, contract: Contract) -> None:
    """Add the photonic implementation to a codelet, if it has one."""
    if (stage := codelet.name) in ("qk", "pv", *_ELECTRONIC):
        one = _Implementation(contract, stage)
        add = codelet.implementation(
            "photonic", name="electronic" if stage in _ELECTRONIC else "optical",
            can_run=one.can_run, version=source_version("photonic"), compiles=True, reports=True,
            **cost_and_energy(one.price),
        )  # fmt: skip
        add(partial(_start, stage, contract.program))


def cost_and_energy(price: Callable[..., "Price"]) -> dict[str, Any]:
    """An implementation's `cost` and `energy`, from one function of (shapes, dtypes, args, device).
    The runtime asks for one and then the other, so the last answer is kept."""
    last: tuple[Any, Price] = None, (0.0, 0.0)

    def part(index: int, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> float:
        nonlocal last
        question, known = (shapes, dtypes, dict(args), device.model), last
        if known[0] != question:
            known = last = question, price(shapes, dtypes, args, device)
        return known[1][index]

    return {"cost": partial(part, 0), "energy": partial(part, 1)}


def objection(device: Device, stage: str, size: int, tolerance: float) -> str | None:
    """Why the device cannot take this stage of attention, or a "matmul" of this inner size."""
    if not tolerance:
        return "its device is inexact, so it needs tolerance= or on='photonic'"
    if not isinstance(device, Photonic):
        return "it has no simulator: use a startile.Photonic, or in a machine file a `chip`"
    if device.chip.core.architecture == "phase-change" and stage != "matmul":
        return "its cells endure few writes, and K and V change with every input"
    budget = budget_for(stage, tolerance)
    error = 0.0 if stage in _ELECTRONIC else usual_quote(device, stage, size, budget).error
    if error > budget:
        allowed = f"tolerance={tolerance} allows {budget:.2g}"
        return f"its {stage} is off by {error:.2g} at best, and {allowed}"
    return None


def budget_for(stage: str, tolerance: float) -> float:
    """The relative error that one product may have, in a call with this tolerance."""
    return tolerance * (_MATMUL_SHARE if stage == "matmul" else SHARE)


def usual_quote(device: Photonic, stage: str, size: int, budget: float) -> Quote:
    """The effort that a stage needs to stay within an error budget on Gaussian data, and its error
    then."""
    if budget == math.inf:
        return Quote(Effort(), math.nan)
    known, key = _usual.setdefault(device, {}), (stage, min(max(size, 1), _MOST_USUAL_SIZE), budget)
    if key not in known:
        rng = np.random.default_rng(0)
        q, k = (rng.standard_normal((n, key[1]), np.float32) for n in (_USUAL_ROWS, _USUAL_KEYS))
        scale = key[1] ** -0.5
        product = {
            "qk": lambda: products.for_scores(q, k.T, scale, lambda x, rows: scale * x),
            "pv": lambda: products.for_values(np.exp(scale * q @ k.T), rng.permutation(k)),
            "matmul": lambda: products.for_any(q, k.T),
        }[stage]()
        known[key] = product.quote(simulator_of(device), budget)
    return known[key]


def price(
    device: Photonic,
    stage: str,
    sizes: tuple[int, int, int, int],
    effort: Effort | None,
    budget: float,
) -> "Price":
    """The seconds and joules of a product of sizes (m, k, n, batch), with its digital part. If
    `effort` is None, those of the digital part alone."""
    (m, k, n, batch), prices = sizes, prices_of(device)
    probing = 2 * products.PROBES * (m * k + k * n + m * n) if stage == "matmul" else 0
    work = products.digital_operations(*sizes) + probing, 4 * batch * k * (m + n)
    total = prices.digital(*work) if budget < math.inf else prices.digital(batch * m * n, 0)
    if effort is not None:
        total += prices.product(sizes, effort, is_signed=stage != "pv")
    # Scores, weights and partial sums stay on the chip.
    of_host = {"qk": k * (m + n), "pv": k * n, "matmul": k * (m + n) + m * n}[stage]
    return prices.task(total, batch * of_host)


@dataclass(frozen=True, slots=True)
class _Implementation:
    contract: Contract
    stage: str

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> Any:
        if "u" in (lengths := self.contract.lengths(shapes, args)):
            return "it takes no table of sequences"
        return (
            objection(device, self.stage, _head_size(lengths), args.get("tolerance", 0.0)) or True
        )

    def price(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Photonic) -> "Price":
        lengths, prices = self.contract.lengths(shapes, args), prices_of(device)
        if self.stage == "softmax":
            return prices.task(prices.softmax(self.contract.pairs(lengths, args)))
        if self.stage == "merge":
            elements = self.contract.pairs(lengths, args)
            return prices.task(prices.digital(2 * elements, 8 * elements), math.prod(shapes[2]))
        size, budget = _head_size(lengths), budget_for(self.stage, args["tolerance"])
        inner = (size, lengths["k"]) if self.stage == "qk" else (lengths["k"], size)
        sizes = lengths["q"], *inner, lengths["b"] * lengths["h"]
        effort = usual_quote(device, self.stage, size, budget).effort
        return price(device, self.stage, sizes, effort, budget)


def _head_size(lengths: dict[str, int]) -> int:
    return lengths.get("d", lengths.get("e", 0))


def _start(
    stage: str, program: Program | None, dtypes: Dtypes, cache: Path | None
) -> Callable[..., Any]:
    from startile.codelets.photonic import running

    if stage in _ELECTRONIC:  # The chip's electronics are exact, as the CPU's kernel is.
        return CONTRACTS[stage].compile(dtypes, cache)
    return partial(running.qk, program) if stage == "qk" else running.pv
