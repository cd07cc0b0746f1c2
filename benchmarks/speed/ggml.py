"""A step of attention in ggml, the library that llama.cpp computes with, called through ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

_TYPES = {"f32": 0, "f16": 1, "q8_0": 8}
_INSTRUCTIONS = ("sse3", "avx2", "avx512", "neon")
_SPARE_BYTES = 256 << 20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, folder: Path, threads: int) -> None:
        """`folder` has libggml-base.so and libggml-cpu.so."""
        self._libraries = [ctypes.CDLL(str(folder / f"libggml-{x}.so")) for x in ("base", "cpu")]
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, c_int(threads))

    def __str__(self) -> str:
        version = ctypes.string_at(self._call("version")).decode()
        has = [x for x in _INSTRUCTIONS if getattr(self._libraries[1], f"ggml_cpu_has_{x}")()]
        return f"ggml {version}, built for {', '.join(has)}"

    def forms(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, storage: str
    ) -> dict[str, Callable[[], np.ndarray]]:
        """Its ways to attend with one query of (heads, size) over (key heads, tokens, size)."""
        context = self._call("init", _InitParams(3 * k.nbytes + _SPARE_BYTES, None, False))
        (heads, size), kv_heads = q.shape, len(k)
        scale, zero = c_float(size**-0.5), c_float(0)

        def tensor(values: np.ndarray, kind: str = "f32") -> c_void_p:
            lengths = [*map(c_int64, values.shape[::-1])]
            made = self._call("new_tensor_3d", context, c_int(_TYPES[kind]), *lengths)
            source = np.ascontiguousarray(values, np.float32)
            rows = c_int64(0), c_int64(source.size // source.shape[-1]), lengths[0]
            places = c_void_p(source.ctypes.data), self._call("get_data", made)
            self._call("quantize_chunk", c_int(_TYPES[kind]), *places, *rows, None)
            return made

        def runner(result: c_void_p, order: tuple[int, ...]) -> Callable[[], np.ndarray]:
            graph = self._call("new_graph", context)
            self._call("build_forward_expand", graph, result)
            data = ctypes.cast(self._call("get_data", result), ctypes.POINTER(c_float))
            out = np.ctypeslib.as_array(data, order)

            def run() -> np.ndarray:
                self._call("backend_graph_compute", self._backend, graph)
                return out

            return run

        keys, values = tensor(k, storage), tensor(v, storage)
        apart, folded = tensor(q[:, None]), tensor(q.reshape(kv_heads, -1, size))
        rest = keys, values, None, scale, zero, zero
        flash = runner(self._call("flash_attn_ext", context, apart, *rest), q.shape)
        shape = heads // kv_heads, kv_heads, size
        together = runner(self._call("flash_attn_ext", context, folded, *rest), shape)
        forms = {
            "flash": flash,
            "flash, heads folded": lambda: together().swapaxes(0, 1).reshape(q.shape),
        }
        if storage == "f16":  # llama.cpp quantises values only for its flash attention.
            scores = self._call("mul_mat", context, keys, folded)
            weights = self._call("soft_max_ext", context, scores, None, scale, zero)
            product = self._call("mul_mat", context, tensor(v.mT, storage), weights)
            forms["matmuls, heads folded"] = runner(product, q.shape)
        return forms

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        library = next(x for x in self._libraries if hasattr(x, f"ggml_{name}"))
        function = getattr(library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))
