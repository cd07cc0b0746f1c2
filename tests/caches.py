"""A `KVCache` beside the plain arrays that its sequences should hold."""

import itertools

import numpy as np

import startile
from oracle import dense

_seeds = itertools.count()


def random_rows(shape, dtype=np.float32):
    return np.random.default_rng(next(_seeds)).standard_normal(shape).astype(dtype)


def laid_out(parts, layout):
    """Each sequence's (heads, tokens, size), as one array."""
    if layout == "thd":
        return np.concatenate([x.swapaxes(0, 1) for x in parts])
    return np.stack(parts) if layout == "bhld" else np.stack(parts).swapaxes(1, 2)


class Mirror:
    def __init__(self, kv_heads, size, dtype="float32", *, handles=False, **settings):
        self.cache = startile.KVCache(kv_heads, size, dtype, **settings)
        self.kv_heads, self.sizes = kv_heads, (size, settings.get("value_size", size))
        self.window = settings.get("window")
        self.given = self.cache.runtime.register if handles else lambda x: x
        self.rows, self._appended_at = {}, {}

    def new(self):
        self.rows[made := self.cache.new()] = [
            np.zeros((self.kv_heads, 0, size), np.float32) for size in self.sizes
        ]
        return made

    def fork(self, sequence):
        self.rows[made := self.cache.fork(sequence)] = self.rows[sequence]
        self._appended_at[made] = self.last_append(sequence)
        return made

    def last_append(self, sequence):
        """The length before it."""
        return self._appended_at.get(sequence, 0)

    def truncate(self, sequence, length):
        self.cache.truncate(sequence, length)
        self.rows[sequence] = [x[:, :length] for x in self.rows[sequence]]

    def append(self, sequences, counts, layout="bhld"):
        k, v = ([random_rows((self.kv_heads, n, size)) for n in counts] for size in self.sizes)
        given = (self.given(laid_out(x, layout)) for x in (k, v))
        self.cache.append(sequences, *given, **_packing(counts, layout))
        self.note(sequences, k, v)

    def note(self, sequences, k, v):
        """These have been appended to a cache of floats."""
        for sequence, *new in zip(sequences, k, v, strict=True):
            old, self._appended_at[sequence] = self.rows[sequence], self.rows[sequence][0].shape[1]
            rounded = [x.astype(self.cache.dtype).astype(np.float32) for x in new]
            self.rows[sequence] = [np.hstack(pair) for pair in zip(old, rounded, strict=True)]

    def check(self, sequences, counts, layout="bhld", **options):
        q = [random_rows((2 * self.kv_heads, n, self.sizes[0])) for n in counts]
        given = self.given(laid_out(q, layout))
        found = self.cache.attention(
            given, sequences, return_lse=True, **_packing(counts, layout), **options
        )
        found = [x.read() if isinstance(x, startile.Handle) else x for x in found]
        for ours, exact in zip(found, self.expected(q, sequences, layout, **options), strict=True):
            np.testing.assert_allclose(ours, exact, atol=1e-5, rtol=1e-5)

    def expected(self, q, sequences, layout="bhld", **options):
        results = []
        options = {x: y for x, y in options.items() if x not in ("fuse", "tile")}
        for n, (queries, sequence) in enumerate(zip(q, sequences, strict=True)):
            k, v = self.rows[sequence]
            assert self.cache.length(sequence) == k.shape[1]
            own = {"q_offset": "bottom_right", **options}
            own |= {"window": (self.window - 1, 0)} if self.window else {}
            own |= {"q_offset": options["q_offset"][n]} if "q_offset" in options else {}
            own |= {"mask": options["mask"][n, ..., : k.shape[1]]} if "mask" in options else {}
            own |= {"bias": options["bias"][..., : k.shape[1]]} if "bias" in options else {}
            out, lse = dense(queries[None], k[None], v[None], **own)
            results.append((out[0], lse[0, ..., None]))
        out, lse = (laid_out(parts, layout) for parts in zip(*results, strict=True))
        return out, lse[..., 0]


def _packing(counts, layout):
    return {"layout": layout} | ({"cu_seqlens": np.cumsum([0, *counts])} if layout == "thd" else {})
