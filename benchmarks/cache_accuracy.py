"""What each of `KVCache`'s formats costs a pretrained model in accuracy.

The model runs in float32 on the start of some topics of Python's own reference manual. The errors
of keys, values and outputs are relative L2 errors in its worst layer, on that layer's exact inputs.
The other columns are of the whole model, with every layer's cache in the format.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import method
import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import startile.transformers

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TOPICS = ("execmodel", "specialnames", "types", "compound")
TOKENS = 1024
FORMATS = ("float32", "float16", "bfloat16", "int8", "float8")


def layer_errors(dtype: str, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[float]:
    """Of the keys, the values and the output."""
    cache = startile.KVCache(k.shape[1], k.shape[3], dtype)
    cache.append([sequence := cache.new()], k, v)
    found = *cache.read(sequence), cache.attention(q, [sequence], causal=True)
    exact = k[0], v[0], startile.attention(*(x.astype(float) for x in (q, k, v)), causal=True)
    return [
        np.linalg.norm(x.astype(float) - y) / np.linalg.norm(y)
        for x, y in zip(found, exact, strict=True)
    ]


def log_probabilities(model: Any, texts: torch.Tensor, dtype: str | None) -> torch.Tensor:
    """Of the token after each but the last. With no dtype, the model uses no cache."""
    model.set_attn_implementation("startile" if dtype else "recorded")
    cache = dtype and startile.transformers.Cache(model.config, dtype)
    return model(texts[:, :-1], cache=cache, use_cache=bool(dtype)).logits.log_softmax(-1)


@torch.inference_mode()
def report(name: str) -> None:
    layers = []

    def recorded(module: Any, *inputs: Any, **options: Any) -> Any:
        layers.append([x[:1].numpy().copy() for x in inputs[:3]])
        return AttentionInterface()["sdpa"](module, *inputs, **options)

    AttentionInterface.register("recorded", recorded)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, paragraphs = AutoTokenizer.from_pretrained(name), [topics[x] for x in TOPICS]
    joined = [" ".join(text.split()) for text in paragraphs]
    texts = tokenizer(joined, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    exact = log_probabilities(model, texts, None)

    def perplexity(predicted: torch.Tensor) -> str:
        return f"{predicted.gather(-1, texts[:, 1:, None]).mean().neg().exp():.3f}"

    print(f'\n{name}, on {texts.numel():,} tokens. Its perplexity on "sdpa": {perplexity(exact)}')
    titles = "Error of keys", "Of values", "Of the output", "Perplexity", "KL divergence, nats"
    method.print_header("Format", *titles, "Same likeliest token")
    for dtype in FORMATS:
        errors = np.max([layer_errors(dtype, *inputs) for inputs in layers], axis=0)
        found = log_probabilities(model, texts, dtype)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        same = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        cells = perplexity(found), f"{abs(divergence):.1e}", f"{same:.1%}"
        method.print_row(dtype, *(f"{x:.1e}" for x in errors), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    startile.transformers.register()
    for name in parser.parse_args().models:
        report(name)


if __name__ == "__main__":
    main()
