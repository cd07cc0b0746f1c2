"""What does optical attention cost distilgpt2 in perplexity, and what energy does it save?

The perplexity is measured, with attention on a simulated chip. The energy and time are modelled,
and are attention's alone: the rest of the model runs in PyTorch, exactly and uncounted. They
include the link and idle power, and the CPU's share at an assumed power.

Needs the `hf` extra, and downloads distilbert/distilgpt2 on first use.
"""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import startile.transformers

MODEL = "distilbert/distilgpt2"
TEXT = """\
The lighthouse at the end of the north wall had been dark for eleven years when the town council \
voted to sell it. Nobody expected a buyer. The roof leaked, the stairs were rusted through in \
two places, and the road to it went under water twice a day. But in the spring a retired \
schoolteacher came up from the city, walked out along the wall at low tide, and paid the asking \
price the same afternoon.

She spent the first summer on the roof and the second on the stairs. The fishermen, who passed \
her every morning on their way out of the harbour, began by laughing at her and ended by lending \
her their tools. One of them remembered that the great lens had never been sent away, as \
everyone believed, but had been packed in straw and left in the cellar of the old customs house. \
It took six people and most of a week to carry the pieces up to the top of the tower.

The lens was made of more than two hundred rings of glass, and each had to be cleaned and set in \
its place by hand. She explained to anyone who would listen that it did not make the light any \
stronger. It only gathered what would have been lost to the sky and the sea, and sent all of it \
in the same direction. With a lamp no bigger than her fist, she said, a ship would see it from \
twenty miles away.

On the last night of October the whole town came down to the beach to watch. For a long time \
nothing happened, and the children began to complain of the cold. Then a white beam swung out \
over the water, crossed the roofs of the houses, and went out to sea again."""


def cases(args: argparse.Namespace) -> Iterator[tuple[str, startile.Photonic, dict[str, Any]]]:
    """A name, the chip, and the options of attention."""
    chip = startile.Photonic(args.chip, seed=args.seed)
    yield "exact, on the CPU", chip, {"on": "cpu"}
    for bits in args.bits:
        narrowed = startile.Photonic(args.chip, seed=args.seed, bits=bits)
        yield f"one pass, {bits} bits", narrowed, {"on": "photonic"}
    for tolerance in args.tolerances:
        yield f"tolerance {tolerance:g}", chip, {"tolerance": tolerance}


def report(
    model: Any, tokens: torch.Tensor, name: str, chip: startile.Photonic, options: dict[str, Any]
) -> None:
    # With no home there are no stored timings, so the modelled figures repeat.
    with startile.Runtime(devices=[chip], clock="virtual", home=False) as runtime, torch.no_grad():
        startile.transformers.register(**options)
        logits = model(tokens, use_cache=False).logits
    summary = runtime.trace.summary()
    seconds, joules = summary.makespan, summary.total_energy
    perplexity = math.exp(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]))
    if options.get("on") == "cpu":  # Exact attention needs no chip, so it pays for none.
        joules -= chip.idle_watts * seconds

    tasks = runtime.trace.tasks
    products = [task for task in tasks if task.codelet in ("qk", "pv", "flash", "decode")]
    optical = sum(task.cost["flops"] for task in products if task.kind == "photonic")
    share = optical / sum(task.cost["flops"] for task in products)
    redone = sum(task.notes.get("redone", False) for task in tasks)
    figures = (f"{figure:.2f}" for figure in (perplexity, joules * 1e3, seconds * 1e3))
    print(row(name, *figures, f"{share:.0%}", redone))


def row(name: str, *cells: Any) -> str:
    return f"{name:<18}" + "".join(f"{cell:>13}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", default="crossbar-8bit", help="a preset or a TOML file")
    parser.add_argument("--bits", type=int, nargs="*", default=[4, 6, 8])
    parser.add_argument("--tolerances", type=float, nargs="*", default=[0.3, 0.1, 0.03])
    parser.add_argument("--text", default=TEXT, help="cut to the model's 1,024 tokens")
    parser.add_argument("--seed", type=int, default=0, help="for the chip's flaws and its noise")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(args.text, return_tensors="pt", truncation=True).input_ids
    if tokens.numel() < 2:
        parser.error("--text needs two tokens or more")
    startile.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="startile")
    try:
        chosen = [*cases(args)]
        print(f"{MODEL} on {tokens.numel()} tokens, with attention on {chosen[0][1].name}\n")
        print(row("", "perplexity", "energy, mJ", "time, ms", "flops sent", "tiles"))
        print(row("", "(measured)", "(modelled)", "(modelled)", "to the chip", "redone"))
        for case in chosen:
            report(model, tokens, *case)
    except (startile.ArgumentError, startile.FileError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
