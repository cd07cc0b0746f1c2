"""Capture Q, K and V from one layer of distilgpt2, run them on Startile, and compare the result
with the model's own attention output.

Needs the `hf` extra, and downloads distilbert/distilgpt2 on first use.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import startile

MODEL = "distilbert/distilgpt2"
TEXT = (
    "The night ferry left the harbour an hour late, because the tide was low and the pilot would "
    "not be hurried. Most of the passengers went below to sleep. A few stayed on deck, watching "
    "the lights of the town shrink behind them, and one of those was carrying a letter that she "
    "had promised not to open until the ferry reached the other side."
)


def capture(text: str, layer: int) -> tuple[list[np.ndarray], np.ndarray]:
    """[q, k, v] and the attention output, each as (batch, length, heads, size)."""
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True)
    block, seen = model.h[layer].attn, {}
    block.c_attn.register_forward_hook(lambda _, inputs, output: seen.update(qkv=output))
    block.c_proj.register_forward_pre_hook(lambda _, inputs: seen.update(out=inputs[0]))
    with torch.no_grad():
        model(**tokens)

    def heads(x: torch.Tensor) -> np.ndarray:
        return x.unflatten(-1, (block.num_heads, block.head_dim)).numpy()

    return [heads(x) for x in seen["qkv"].chunk(3, dim=-1)], heads(seen["out"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--layer", type=int, choices=range(6), default=3)
    parser.add_argument(
        "--save", type=Path, help="a .npz file to hold q, k and v, for startile run"
    )
    args = parser.parse_args()
    if not args.text:
        parser.error("--text is empty")
    if args.save and args.save.suffix != ".npz":
        parser.error("--save must end in .npz")

    (q, k, v), expected = capture(args.text, args.layer)
    print(f"Layer {args.layer} of {MODEL}: {q.shape[1]} tokens, {q.shape[2]} heads")
    for name, fuse in (("fused", True), ("staged", False)):
        out = startile.attention(q, k, v, causal=True, layout="blhd", fuse=fuse)
        np.testing.assert_allclose(out, expected, atol=1e-4)
        print(f"{name}: matches the model, largest difference {np.abs(out - expected).max():.1e}")

    if args.save:
        np.savez(args.save, q=q, k=k, v=v)
        print(f"Try: startile run {args.save} -o out.npz --causal --layout blhd")


if __name__ == "__main__":
    main()
