"""Generate text with distilgpt2, with its attention on Startile, and show where the tasks ran.

Needs the `hf` extra, and downloads distilbert/distilgpt2 on first use.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import startile.transformers

PROMPT = "The night ferry left the harbour an hour late, because"


def generate(model_name: str, prompt: str, tokens: int) -> str:
    startile.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(model_name, attn_implementation="startile")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    generated = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=tokens,
        do_sample=False,
        no_repeat_ngram_size=3,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(generated[0], skip_special_tokens=True)


def report(trace: startile.Trace) -> None:
    for by in ("label", "codelet", "worker"):
        print(f"\n{by:<12}{'tasks':>7}{'busy ms, measured':>20}")
        for part, summary in trace.summary(by=by).items():
            print(f"{part:<12}{summary.tasks:>7}{summary.busy * 1e3:>20.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--trace", type=Path, help="a file for the trace, to open in Perfetto")
    args = parser.parse_args()
    if not args.prompt or args.tokens < 1:
        parser.error("give a prompt that is not empty, and at least one token to generate")

    with startile.Runtime() as runtime:
        print(generate(args.model, args.prompt, args.tokens))
    report(runtime.trace)
    if args.trace:
        runtime.trace.save(args.trace)


if __name__ == "__main__":
    main()
