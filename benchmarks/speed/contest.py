"""Measuring one case: check every form, find the peers' best in heats, and run the rounds."""

from dataclasses import dataclass, field

import method
import numpy as np
import torch

from speed.ceilings import Ceiling
from speed.problem import Form, Forms

PEERS = PYTORCH, ORT, OPENVINO, ZENTORCH = "PyTorch", "ONNX Runtime", "OpenVINO", "zentorch"

ERROR_ALLOWED = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 2e-2,
}
"""The relative L2 distance up to which two results agree."""

HEATS = (1.4, 1.1)
"""After each heat, a form stays if its time is within this factor of its library's best."""


@dataclass(frozen=True)
class Contest:
    """`work` is in the ceiling's unit. `variants` are Startile's other ways to the same answer."""

    ours: Form
    peers: dict[str, Forms]
    work: float
    ceiling: Ceiling
    variants: Forms = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """Seconds per call, in each round. A peer is there with its best form, and that form's name."""

    ours: np.ndarray
    peers: dict[str, tuple[str, np.ndarray]]
    variants: dict[str, np.ndarray] = field(default_factory=dict)
    at_ceiling: np.ndarray | None = None
    rate: str = ""

    def speed_up(self) -> float:
        best = min((seconds for _, seconds in self.peers.values()), key=np.median)
        return float(np.median(best / self.ours))

    def share(self) -> float:
        return float(np.median(self.at_ceiling / self.ours))

    def relative_speed(self, variant: str) -> float:
        return float(np.median(self.ours / self.variants[variant]))


def measure(contest: Contest, rounds: int, flex: bool) -> Result:
    peers = {
        peer: {name: form for name, form in forms.items() if flex or not name.startswith("Flex")}
        for peer, forms in contest.peers.items()
    }
    _check(contest.ours, [contest.variants, *peers.values()])
    contenders = {peer: _contenders(forms) for peer, forms in peers.items() if forms}

    sides = {"ceiling": contest.ceiling.call, "ours": contest.ours.call}
    sides |= {name: form.call for name, form in contest.variants.items()}
    sides |= {(peer, n): peers[peer][n].call for peer, names in contenders.items() for n in names}
    seconds = method.take_turns(sides, rounds)

    def best(peer: str) -> tuple[str, np.ndarray]:
        name = min(contenders[peer], key=lambda name: np.median(seconds[peer, name]))
        return name, seconds[peer, name]

    def rate(work: float, side: str) -> str:
        return f"{work / np.median(seconds[side]) / 1e9:.0f}"

    ceiling = contest.ceiling
    return Result(
        seconds["ours"],
        {peer: best(peer) for peer in contenders},
        {name: seconds[name] for name in contest.variants},
        seconds["ceiling"] * contest.work / ceiling.work,
        f"{rate(contest.work, 'ours')} of {rate(ceiling.work, 'ceiling')} G{ceiling.unit}/s",
    )


def _check(ours: Form, others: list[Forms]) -> None:
    """This also warms every form."""
    expected = ours.read(ours.call()).flatten()
    for name, form in (item for forms in others for item in forms.items()):
        got = form.read(form.call()).flatten().double()
        error = torch.dist(expected.double(), got) / got.norm()
        if not error <= ERROR_ALLOWED[expected.dtype]:
            raise SystemExit(f"Startile and {name} differ by {error:.1e}")


def _contenders(forms: Forms) -> list[str]:
    seconds = dict.fromkeys(forms, np.inf)
    for margin in HEATS:
        if len(seconds) > 1:
            seconds = {n: min(s, method.turn(forms[n].call)) for n, s in seconds.items()}
            seconds = {n: s for n, s in seconds.items() if s <= margin * min(seconds.values())}
    return list(seconds)
