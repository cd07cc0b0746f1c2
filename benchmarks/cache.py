"""The speed of `KVCache`: steps in each format, shared prefixes, appends, and a model's tokens.

With --ggml, steps are also timed in llama.cpp's own library. Build that for this processor, with
`cmake -B build -DGGML_NATIVE=ON && cmake --build build`, and give the folder of libggml-cpu.so.
"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import method
import ml_dtypes
import numpy as np
import torch
from speed import ceilings, model
from speed.ggml import Ggml

import startile

SHAPES = ((32, 8, 128, 65_536), (12, 12, 64, 65_536))
"""Query heads, key heads, head size and tokens. In int8, each cache has over 100 MiB."""
ERRORS = {"float32": 1e-4, "bfloat16": 1e-2, "float16": 2e-3, "int8": 2e-2, "float8": 8e-2}
"""The most that an output may differ from float32's, relative to its norm."""
GGML_FORMATS = {"float16": "f16", "int8": "q8_0"}
CONTEXTS = (32, 512, 8000)
STEPS = 16

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def check(found: np.ndarray, exact: np.ndarray, most: float) -> None:
    error = np.linalg.norm(found.astype(np.float32).ravel() - exact.ravel()) / np.linalg.norm(exact)
    assert error < most, error


def scattered(k: np.ndarray, v: np.ndarray, dtype: str, size: int) -> tuple[startile.KVCache, Any]:
    """A cache with one sequence, whose pages lie in random order, as after long use."""
    cache = startile.KVCache(k.shape[1], k.shape[3], dtype, page_size=size)
    others, sequence = [cache.new() for _ in range(k.shape[2] // size)], cache.new()
    for other in others:
        cache.append([other], k[:, :, :1], v[:, :, :1])
    for page, n in enumerate(rng.permutation(len(others))):
        cache.free(others[n])
        cache.append([sequence], *(x[:, :, size * page : size * (page + 1)] for x in (k, v)))
    return cache, sequence


def dense_step(q: np.ndarray, k: np.ndarray, v: np.ndarray, dtype: str) -> method.Side:
    """`attention` on plain arrays. It takes none of 8 bits, so those get one long page."""
    if "8" not in dtype:
        given = [x.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype) for x in (q, k, v)]
        return partial(startile.attention, *given)
    cache = startile.KVCache(k.shape[1], k.shape[3], dtype, page_size=k.shape[2])
    cache.append([sequence := cache.new()], k, v)
    return partial(cache.attention, q, [sequence])


def steps(rounds: int, page_size: int, ggml: Ggml | None) -> None:
    titles = "ms", "GB/s", "Share of the memory ceiling", "Speed over float32", "Speed over dense"
    method.print_header("Heads, size", "Format", *titles, "llama.cpp, ms", "Speed over llama.cpp")
    for heads, kv_heads, size, tokens in SHAPES:
        q, k, v = normal(1, heads, 1, size), *normal(2, 1, kv_heads, tokens, size)
        exact, wide = startile.attention(q, k, v), scattered(k, v, "float32", page_size)
        ceiling = ceilings.memory(torch.from_numpy(k))
        for dtype, error in ERRORS.items():
            cache, sequence = wide if dtype == "float32" else scattered(k, v, dtype, page_size)
            sides = {
                "float32": partial(wide[0].attention, q, [wide[1]]),
                "paged": partial(cache.attention, q, [sequence]),
                "dense": dense_step(q, k, v, dtype),
            }
            forms = {}
            if ggml is not None and dtype in GGML_FORMATS:
                forms = ggml.forms(q[0, :, 0], k[0], v[0], GGML_FORMATS[dtype])
            for name, side in (sides | forms).items():
                check(side(), exact, 0.2 if name in forms else error)
            seconds = method.take_turns(sides | forms | {"ceiling": ceiling.call}, rounds)
            ours, peer = seconds["paged"], ["", ""]
            if best := min(forms, key=lambda name: np.median(seconds[name]), default=None):
                theirs = seconds[best]
                peer = [f"{np.median(theirs) * 1e3:.3g} ({best})", method.ratio(theirs, ours)]
            share = np.median(cache.nbytes / ours / (ceiling.work / seconds["ceiling"]))
            method.print_row(
                f"{heads} on {kv_heads}, {size}", dtype, f"{np.median(ours) * 1e3:.3g}",
                f"{cache.nbytes / np.median(ours) / 1e9:.0f}", f"{share:.0%}",
                *(method.ratio(seconds[name], ours) for name in ("float32", "dense")), *peer,
            )  # fmt: skip


def prefixes(rounds: int, count: int = 32, shared: int = 4096, own: int = 32) -> None:
    """A step appends a token to every sequence, and attends."""
    method.print_header("Heads, size", "Forks, ms", "Copies, ms", "Speed of forks")
    for heads, kv_heads, size, _ in SHAPES:
        prefix, rest = normal(2, 1, kv_heads, shared, size), normal(2, count, kv_heads, own, size)
        q, token = normal(count, heads, 1, size), normal(2, count, kv_heads, 1, size)
        sides = {}
        for name in ("forks", "copies"):
            cache = startile.KVCache(kv_heads, size)
            sequences = [cache.new() for _ in range(1 if name == "forks" else count)]
            for sequence in sequences:
                cache.append([sequence], *prefix)
            sequences += [cache.fork(sequences[0]) for _ in range(count - len(sequences))]
            cache.append(sequences, *rest)
            sides[name] = partial(_step, cache, sequences, q, token, shared + own)
        check(sides["forks"](), sides["copies"](), 1e-5)
        forks, copies = method.take_turns(sides, rounds).values()
        times = (f"{np.median(x) * 1e3:.3g}" for x in (forks, copies))
        method.print_row(f"{heads} on {kv_heads}, {size}", *times, method.ratio(copies, forks))


def _step(cache: Any, sequences: list[Any], q: Any, token: Any, least: int) -> np.ndarray:
    """Lengths change in every step, but stay within 64 tokens of `least`."""
    for sequence in sequences if cache.length(sequences[0]) == least + 64 else ():
        cache.truncate(sequence, least)
    cache.append(sequences, *token)
    return cache.attention(q, sequences)


def appends(count: int = 4096) -> None:
    method.print_header("Format", "Tokens before", "Median append, µs", "Mean", "Longest")
    token, chunk = normal(2, 1, 8, 1, 128), normal(2, 1, 8, 1024, 128)
    for dtype in ("float32", "int8"):
        cache = startile.KVCache(8, 128, dtype)
        sequence = cache.new()
        for length in (1024, 16_384, 262_144):
            while cache.length(sequence) < length:
                cache.append([sequence], *chunk)
            ends = [time.perf_counter()]
            for _ in range(count):
                cache.append([sequence], *token)
                ends.append(time.perf_counter())
            times = (f"{f(np.diff(ends)) * 1e6:.0f}" for f in (np.median, np.mean, np.max))
            method.print_row(dtype, f"{length:,}", *times)


@torch.inference_mode()
def tokens(rounds: int) -> None:
    """The small Llama of `suite.py`. Each side makes some tokens, and then takes them back."""
    from transformers import DynamicCache

    ours, theirs = model.models("llama")
    titles = '"sdpa" with the stock cache, ms', "Speed of Startile with the stock cache"
    method.print_header("Tokens before", *titles, "With its own", "With its own in int8")
    for length in CONTEXTS:
        prompt = torch.randint(ours.config.vocab_size, (1, length))
        pairs = [
            (theirs, DynamicCache(config=theirs.config)),
            (ours, DynamicCache(config=ours.config)),
            *((ours, startile.transformers.Cache(ours.config, x)) for x in (None, "int8")),
        ]
        for side, cache in pairs:
            side(prompt, cache=cache, logits_to_keep=1)
        logits = [_decode(*pair)[1].numpy() for pair in pairs]
        for found, error in zip(logits[1:], (1e-4, 1e-4, 2e-2), strict=True):
            check(found, logits[0], error)
        stock, *others = np.array([[_decode(*x)[0] for x in pairs] for _ in range(rounds)]).T
        speeds = (method.ratio(stock, x) for x in others)
        method.print_row(f"{length:,}", f"{np.median(stock) * 1e3:.3g}", *speeds)


def _decode(side: Any, cache: Any) -> tuple[float, torch.Tensor]:
    method.settle()
    ends = [time.perf_counter()]
    for token in torch.arange(STEPS).view(-1, 1, 1):
        logits = side(token, cache=cache).logits
        ends.append(time.perf_counter())
    cache.crop(-STEPS)
    return float(np.median(np.diff(ends))), logits


def main() -> None:
    parser = method.command_line(__doc__)
    parser.add_argument("--ggml", type=Path, help="a folder with ggml's libraries")
    parser.add_argument("--page-size", type=int, default=256, help="in steps. KVCache's default")
    parser.add_argument("parts", nargs="*", help="any of steps, prefixes, appends and tokens")
    args = parser.parse_args()
    method.begin()
    ggml = args.ggml and Ggml(args.ggml, torch.get_num_threads())
    print(f"llama.cpp is {ggml}." if ggml else "llama.cpp is left out: see --ggml.")
    parts = {
        "steps": partial(steps, args.rounds, args.page_size, ggml),
        "prefixes": partial(prefixes, args.rounds),
        "appends": appends,
        "tokens": partial(tokens, args.rounds),
    }
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
