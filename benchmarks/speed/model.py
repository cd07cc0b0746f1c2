"""Language models through the Transformers adapter, against the same weights on the default, SDPA.

Nothing is tuned for either side: this is what a user gets by changing `attn_implementation`.
"""

import copy
import functools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import method
import numpy as np
import torch
from torch import Tensor

from speed.contest import PYTORCH, Result

MODEL = "distilbert/distilgpt2"
LLAMA = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12, "vocab_size": 8192,
    "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip
NEW_TOKENS = 16
RUNS_IN_A_ROUND = 3

LEGEND = f"""\
model: {MODEL}, with the time inside attention in a prefill, the whole of that
prefill, and the time per token for {NEW_TOKENS} that follow a prompt. llama is the same for a Llama
with random weights: {LLAMA["num_hidden_layers"]} layers, each of {LLAMA["num_attention_heads"]} \
heads on {LLAMA["num_key_value_heads"]}."""

Run = Callable[[Any], tuple[float, Tensor]]
"""Uses the model, and gives the seconds that count and an output to check."""


def inside_attention(tokens: int, model: Any) -> tuple[float, Tensor]:
    from transformers import AttentionInterface

    name, seconds = model.config._attn_implementation, []
    attend = AttentionInterface()[name]

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = attend(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    AttentionInterface.register(name, timed)
    try:
        _, logits = prefill(tokens, model)
    finally:
        AttentionInterface.register(name, attend)
    assert len(seconds) == model.config.n_layer
    return sum(seconds), logits


def prefill(tokens: int, model: Any) -> tuple[float, Tensor]:
    """The whole, which would show a cost that attention had only pushed on to the next layer."""
    prompt = _prompt(tokens, model)
    start = time.perf_counter()
    logits = model(prompt, logits_to_keep=1).logits
    return time.perf_counter() - start, logits


def per_token(tokens: int, model: Any) -> tuple[float, Tensor]:
    prompt, times = _prompt(tokens, model), []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    text = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), logits_processor=[note_time],
        min_new_tokens=NEW_TOKENS + 1, max_new_tokens=NEW_TOKENS + 1, do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )  # fmt: skip
    return float(np.median(np.diff(times))), text


CASES: dict[str, tuple[str, Run]] = {
    "model-attention-1024": (MODEL, partial(inside_attention, 1024)),
    "model-prefill-1024": (MODEL, partial(prefill, 1024)),
    "model-token-32": (MODEL, partial(per_token, 32)),
    "model-token-512": (MODEL, partial(per_token, 512)),
    "model-token-llama-32": ("llama", partial(per_token, 32)),
    "model-token-llama-512": ("llama", partial(per_token, 512)),
}


def measure(case: tuple[str, Run], rounds: int) -> Result:
    name, run = case

    def on(model: Any) -> tuple[float, Tensor]:
        method.settle()
        with torch.inference_mode():
            return run(model)

    sides = models(name)
    torch.testing.assert_close(*(on(side)[1] for side in sides), rtol=1e-4, atol=1e-3)
    seconds = np.array([[on(side)[0] for side in sides] for _ in range(RUNS_IN_A_ROUND * rounds)])
    return Result(seconds[:, 0], {PYTORCH: ("SDPA", seconds[:, 1])})


@functools.cache
def models(name: str) -> tuple[Any, Any]:
    """The model on Startile, and on SDPA. They share their weights, but are two objects, so that
    only the first pays for the hooks that Startile adds to a model."""
    import transformers

    import startile.transformers

    transformers.logging.disable_progress_bar()
    startile.transformers.register()
    if name == "llama":
        theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval()
    else:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    theirs.set_attn_implementation("sdpa")
    ours = copy.deepcopy(theirs, {id(weight): weight for weight in theirs.parameters()})
    ours.set_attn_implementation("startile")
    return ours, theirs


def _prompt(tokens: int, model: Any) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, tokens), generator=seeded)
