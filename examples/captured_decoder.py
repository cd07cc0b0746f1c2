"""A whole pretrained Llama as one captured graph. Each run reads a token and chooses the next.

The token and its position are handles, and the keys and values are in a `KVCache` for each layer.
So the graph is captured once, however long the text grows. Transformers only loads the weights,
and then generates the same text to compare with.

Needs the `hf` extra, and downloads HuggingFaceTB/SmolLM2-135M-Instruct on first use.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import startile
from startile import Handle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The night ferry left the harbour an hour late, because"

compiled = numba.njit(nogil=True, fastmath={"reassoc", "contract"})


@startile.codelet(modes=("r", "r", "w"))
@compiled
def embed(table: np.ndarray, token: np.ndarray, x: np.ndarray) -> None:
    if not 0 <= token[0] < len(table):
        raise IndexError("the token is not in the vocabulary")
    for i in range(len(x)):
        x[i] = table[token[0], i]


@startile.codelet(modes=("r", "r", "w"))
@compiled
def rms_norm(gain: np.ndarray, x: np.ndarray, out: np.ndarray, *, epsilon: float) -> None:
    scale = 1 / math.sqrt(np.dot(x, x) / len(x) + epsilon)
    for i in range(len(x)):
        out[i] = gain[i] * x[i] * scale


@startile.codelet(
    modes=("r", "r", "w"), cost=lambda shapes, *_: startile.Work(bytes=4 * math.prod(shapes[0]))
)
@compiled
def matvec(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    np.dot(weight, x, out)


@startile.codelet(modes=("r", "rw"))
@compiled
def add(x: np.ndarray, total: np.ndarray) -> None:
    total += x


@startile.codelet(modes=("r", "rw"))
@compiled
def swiglu(gate: np.ndarray, x: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] *= gate[i] / (1 + math.exp(-gate[i]))


@startile.codelet(modes=("r", "r", "rw"))
@compiled
def rotate(frequencies: np.ndarray, position: np.ndarray, heads: np.ndarray) -> None:
    """The rotary embedding. It pairs the first half of each head with the second."""
    half = len(frequencies)
    for i in range(half):
        angle = np.float32(position[0]) * frequencies[i]
        cos, sin = math.cos(angle), math.sin(angle)
        for head in heads:
            a, b = head[i], head[half + i]
            head[i], head[half + i] = a * cos - b * sin, a * sin + b * cos


@startile.codelet(modes=("r", "w", "rw"))
@compiled
def choose(logits: np.ndarray, token: np.ndarray, position: np.ndarray) -> None:
    token[0] = logits.argmax()
    position[0] += 1


class Decoder:
    """Greedy decoding of one text, with the weights of a `LlamaForCausalLM` in float32."""

    def __init__(self, model: Any, runtime: startile.Runtime) -> None:
        config, parts = model.config, model.model
        is_plain = config.model_type == "llama" and config.hidden_act == "silu"
        if not is_plain or config.attention_bias or config.mlp_bias:
            raise ValueError("this example runs only Llama models with SiLU and no biases")
        if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3"):
            raise ValueError("this example needs a rotary embedding whose frequencies are fixed")
        self.runtime = runtime
        self.token, self.position = runtime.zeros(1, np.int64), runtime.zeros(1, np.int64)
        self.frequencies = runtime.register(parts.rotary_emb.inv_freq)

        with runtime.capture() as self.graph:
            x = runtime.empty(config.hidden_size, np.float32)
            runtime.submit(embed, runtime.register(parts.embed_tokens.weight), self.token, x)
            for layer in parts.layers:
                with runtime.label("attention"):
                    mixed = self.attention(layer.self_attn, self.norm(layer.input_layernorm, x))
                    runtime.submit(add, mixed, x)
                with runtime.label("feed-forward"):
                    hidden = self.norm(layer.post_attention_layernorm, x)
                    runtime.submit(add, self.feed_forward(layer.mlp, hidden), x)
            with runtime.label("logits"):
                logits = self.linear(model.lm_head, self.norm(parts.norm, x))
                runtime.submit(choose, logits, self.token, self.position)

    def generate(self, prompt: list[int]) -> Iterator[int]:
        for token in prompt:
            self.token.write(token)
            self.graph.run()
        while True:
            yield self.token.read().item()
            self.graph.run()

    def attention(self, module: Any, x: Handle) -> Handle:
        size = module.head_dim
        q, k, v = (
            self.linear(projection, x).reshape(1, -1, 1, size)
            for projection in (module.q_proj, module.k_proj, module.v_proj)
        )
        for heads in (q, k):
            self.runtime.submit(rotate, self.frequencies, self.position, heads.reshape(-1, size))
        cache = startile.KVCache(k.shape[1], size, runtime=self.runtime)
        sequences = [cache.new()]  # The graph keeps it, and its cache, alive.
        cache.append(sequences, k, v)
        return self.linear(module.o_proj, cache.attention(q, sequences).reshape(-1))

    def feed_forward(self, module: Any, x: Handle) -> Handle:
        hidden = self.linear(module.up_proj, x)
        self.runtime.submit(swiglu, self.linear(module.gate_proj, x), hidden)
        return self.linear(module.down_proj, hidden)

    def norm(self, module: Any, x: Handle) -> Handle:
        gain, out = self.runtime.register(module.weight), self.runtime.empty(x.shape, x.dtype)
        self.runtime.submit(rms_norm, gain, x, out, args={"epsilon": module.variance_epsilon})
        return out

    def linear(self, module: Any, x: Handle) -> Handle:
        """Each worker gets a block of the rows."""
        weight = self.runtime.register(module.weight)
        out = self.runtime.empty(weight.shape[0], x.dtype)
        rows = math.ceil(weight.shape[0] / self.runtime.devices[0].workers)
        for start in range(0, weight.shape[0], rows):
            self.runtime.submit(matvec, weight[start : start + rows], x, out[start : start + rows])
        return out


@torch.inference_mode()
def with_transformers(model: Any, prompt: list[int]) -> Iterator[int]:
    cache, tokens = DynamicCache(config=model.config), torch.tensor([prompt])
    while True:
        tokens = model(tokens, cache=cache, logits_to_keep=1).logits.argmax(-1)
        yield tokens.item()


def timed(tokens: Iterator[int], count: int) -> tuple[list[int], float]:
    """The first so many tokens, and the median seconds from one to the next."""
    taken, times = zip(*[(next(tokens), time.perf_counter()) for _ in range(count)], strict=True)
    return [*taken], statistics.median(np.diff(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    if not args.prompt or args.tokens < 2:
        parser.error("give a prompt that is not empty, and at least two tokens to generate")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt).input_ids
    with startile.Runtime(devices=[]) as runtime:
        decoder = Decoder(model, runtime)
        print(f"{len(decoder.graph)} tasks, compiled: {decoder.graph.compiled}")
        ours, our_seconds = timed(decoder.generate(prompt), args.tokens)
    theirs, their_seconds = timed(with_transformers(model, prompt), args.tokens)

    print(tokenizer.decode(prompt + ours))
    if ours != theirs:
        raise SystemExit(f"Transformers wrote something else: {tokenizer.decode(prompt + theirs)}")
    print(f"\nAll {len(ours)} tokens match Transformers'.")
    print(f"Measured: {our_seconds * 1e3:.1f} ms a token, and {their_seconds * 1e3:.1f} there.")


if __name__ == "__main__":
    main()
