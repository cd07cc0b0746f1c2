"""Startile's attention beside PyTorch, ONNX Runtime, OpenVINO, zentorch and the ceilings.

Each peer tries every form that might be its best, with the outputs checked, and its fastest go on
to the rounds. There Startile, the peers and the ceiling take turns on the same cores. The last
table holds the figures to Startile's targets.

FlexAttention needs a C++ compiler, and on the first run some minutes to compile.
"""

import time
from collections import defaultdict

import method
import numpy as np
import onnxruntime
import torch
from speed import cases, ceilings, contest, model, ov, targets, zen

NAMES = [*cases.CASES, *model.CASES]


def print_row(name: str, result: contest.Result) -> None:
    def ms(seconds: np.ndarray) -> str:
        return np.format_float_positional(1e3 * np.median(seconds), 3, fractional=False, trim="-")

    peers = {peer: f"{ms(seconds)} ({form})" for peer, (form, seconds) in result.peers.items()}
    method.print_row(
        name,
        ms(result.ours),
        result.rate,
        f"{result.share():.0%}" if result.rate else "",
        *(peers.get(peer, "") for peer in contest.PEERS),
        f"{result.speed_up():.2f}",
        "; ".join(f"{variant} {result.relative_speed(variant):.2f}" for variant in result.variants),
    )


def main() -> None:
    parser = method.command_line(__doc__, rounds=5)
    parser.epilog = "cases:\n  " + "\n  ".join(NAMES)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="a name or its first words, such as causal-4096"
    )
    parser.add_argument("--no-flex", action="store_true", help="leave FlexAttention out")
    args = parser.parse_args()
    for group in args.cases:
        if not targets.rows_of(group, NAMES):
            parser.error(f"there is no case {group!r}: --help lists them")
    chosen = [name for group in args.cases for name in targets.rows_of(group, NAMES)] or NAMES

    start = time.perf_counter()
    method.begin()
    present = [name for dtype in ceilings.FEATURES for name in ceilings.instruction_sets(dtype)]
    print(f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {ov.VERSION}, ", end="")
    print(f"zentorch {zen.VERSION or 'left out'}. Rounds: {args.rounds}.")
    print(f"16-bit matrix instructions: {', '.join(present) or 'none'}.")
    print(cases.LEGEND, model.LEGEND, sep="\n")

    method.print_header(
        "Case", "Startile, ms", "Rate, and the ceiling's", "Share",
        *(f"{peer}, ms" for peer in contest.PEERS),
        "Over the best peer", "Startile's other forms, relative speed",
    )  # fmt: skip
    results, ceiling_rates = {}, defaultdict(list)
    for name in dict.fromkeys(chosen):
        torch.manual_seed(0)
        if name in model.CASES:
            results[name] = model.measure(model.CASES[name], args.rounds)
        else:
            case = cases.CASES[name]()
            results[name] = contest.measure(case, args.rounds, flex=not args.no_flex)
            ceiling = case.ceiling
            rates = ceiling_rates[ceiling.title, ceiling.form, ceiling.unit]
            rates.append(case.work / np.median(results[name].at_ceiling))
        print_row(name, results[name])

    for peak in map(ceilings.instructions, (torch.float64, torch.float32, torch.bfloat16)):
        ceiling_rates[peak.title, peak.form, peak.unit] = [peak.rate() for _ in range(args.rounds)]
    method.print_header("Ceiling", "Its fastest form", "Median", "Range")
    for (what, form, unit), rates in ceiling_rates.items():
        low, median, high = np.percentile(rates, [0, 50, 100]) / 1e9
        method.print_row(what, form, f"{median:.0f} G{unit}/s", f"{low:.0f} to {high:.0f}")
    targets.report(results, NAMES)
    print(f"\nThis took {(time.perf_counter() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
