"""Run the architectures of Transformers on Startile, and compare them with eager attention."""

import argparse
import gc
import resource
import sys
from collections import Counter

import torch

from architectures.catalogue import KINDS
from architectures.comparison import examine

MOST_BYTES = 6 * 2**30


def main():
    parser = argparse.ArgumentParser("python -m architectures", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, all of them")
    kinds = parser.parse_args().kinds or KINDS
    if unknown := sorted(set(kinds) - set(KINDS)):
        parser.error(f"Transformers has no model_type {', '.join(unknown)}")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))

    architectures, cases, with_gaps = Counter(), Counter(), 0
    for kind in kinds:
        verdict = examine(kind)
        print(f"{kind}: {verdict.outcome}", verdict.reason, flush=True)
        for name, case in verdict.cases.items():
            is_expected = case.outcome == "refused" and name.endswith("output_attentions")
            if case.outcome not in ("matched", "matched sdpa") and not is_expected:
                print(f"    {name}: {case.outcome}", case.reason)
        for gap in verdict.gaps:
            print(f"    gap: {gap}")
        architectures[verdict.outcome] += 1
        cases.update(case.outcome for case in verdict.cases.values())
        with_gaps += bool(verdict.gaps)
        gc.collect()
        gc.freeze()  # Or each collection would go through every module imported so far.

    for title, counts in (("architectures", architectures), ("cases", cases)):
        parts = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        print(f"\n{counts.total()} {title}: {parts}", end="")
    print(f"\n{with_gaps} matched architectures have a gap")
    return int("FAULT" in architectures)


if __name__ == "__main__":
    sys.exit(main())
