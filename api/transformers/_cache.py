"""`Cache`: a Transformers cache whose attention layers each keep a `KVCache`.

A layer's `update` must return all its keys and values as tensors. It returns lazy ones. Startile's
attention reads the pages behind those, and any other code that touches them gets a copy.
"""

import copy
from typing import Any, NamedTuple, NoReturn, Self

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedConfig, cache_utils

from startile._cache.kv_cache import KVCache
from startile._cache.pages import CachedSequence
from startile._cache.settings import storage_dtype
from startile._io.arrays import as_kind_of
from startile._io.pytorch import is_being_compiled, needs_autograd, uncompiled
from startile.runtime import ArgumentTypeError, Runtime, StateError, UnsupportedError
from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.torch._inference import without_derivative
from startile.torch._operator import autocast
from startile.transformers._lazy import LazyTensor, materialized

_PAGED = ("full_attention", "sliding_attention", "chunked_attention")
_WITHOUT_KEYS = ("linear_attention", "conv", "dummy")


class Cache(cache_utils.Cache):  # type: ignore[misc]
    """Pass it to a model, or to `generate`, in place of a `DynamicCache`. No step copies the
    earlier tokens, and beams share them.

    Args:
        config: the model's.
        dtype: how keys and values are stored, as for `KVCache`. By default, the model's own dtype.
        rollback: how many tokens of earlier steps a sliding layer can take back.
        max_bytes: the most that one layer may hold. By default, its share of the machine's memory.
        runtime: by default, the one that is current when the first tokens come.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: Any = None,
        *,
        rollback: int = 64,
        max_bytes: int | str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise ArgumentTypeError(f"config must be a model's config, not {shown(config)}")
        stored, layers = None if dtype is None else storage_dtype(dtype), []
        kinds = cache_utils.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        if max_bytes is None:  # Addresses are reserved for it, and a process has only so many.
            max_bytes = psutil.virtual_memory().total // max(
                1, kinds[0].count(_PAGED[0]) or len(kinds[0])
            )
        options = {
            "rollback": checks.integer("rollback", rollback, 0),
            "max_bytes": checks.byte_count("max_bytes", max_bytes),
            "runtime": runtime,
        }
        for kind, settings in zip(*kinds, strict=False):
            if kind in _PAGED:
                layers.append(PagedLayer(stored, settings.get("sliding_window"), options))
            elif kind in _WITHOUT_KEYS:
                layers.append(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](**settings))
            else:
                raise UnsupportedError(
                    f"{config.model_type} has layers of the kind {kind!r}, which keep more than "
                    "keys and values: use Transformers' own cache"
                )
        super().__init__(layers=layers)

    def __iter__(self) -> Any:
        return ((layer.keys, layer.values, None) for layer in self.layers)


class Step(NamedTuple):
    """The tokens that one `update` returned."""

    layer: "PagedLayer"
    sequences: list[CachedSequence]
    """The layer's list at the time. It makes a new one for any change but an append."""
    start: int
    shape: tuple[int, int, int, int]
    """Of the keys."""


class CachedRows(LazyTensor):
    """A step's keys, or its values."""

    step: Step
    column: int
    """0 for keys, and 1 for values."""
    pair: list[Tensor]
    """Both, once either has been computed."""

    def compute(self) -> Tensor:
        layer, sequences, start, (_, _, tokens, _) = self.step
        if layer.sequences is not sequences:
            raise StateError("these keys were returned before the cache was cropped or reordered")
        self.pair[:] = self.pair or layer.read(start)
        return self.pair[self.column][:, :, :tokens]


class PagedLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """It has a sequence for each row of the batch, and they are all equally long."""

    is_croppable = True

    def __init__(self, dtype: Any, window: int | None, options: dict[str, Any]) -> None:
        self._stored, self._options = dtype, options
        self.sliding_window, self.is_sliding = window, window is not None
        self.reset()

    def reset(self) -> None:
        self.sequences: list[CachedSequence] = []
        self.is_initialized = self._has_lost_gradients = False
        self.cumulative_length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, size = key_states.shape
        own = storage_dtype(torch.promote_types(key_states.dtype, value_states.dtype))
        self.cache = KVCache(
            heads, size, self._stored or own, value_size=value_states.shape[-1],
            window=self.sliding_window and (self.sliding_window - 1, None), **self._options,
        )  # fmt: skip
        self._is_exact, self.device = self.cache.dtype == own, key_states.device
        self._elements = [
            x.new_empty((1, heads, 1, x.shape[-1])) for x in (key_states, value_states)
        ]
        """One token of each, which lends lazy tensors its dtype and device."""
        self.sequences, self.is_initialized = [self.cache.new() for _ in range(batch)], True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if is_being_compiled():  # A compiled graph can take only real tensors.
            dense: tuple[Tensor, Tensor] = uncompiled(self._update_densely)(
                key_states, value_states
            )
            return dense
        key_states, value_states = autocast(key_states, value_states)  # As attention would.
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.cache.append(self.sequences, key_states, value_states)
        self._has_lost_gradients |= needs_autograd(key_states, value_states)
        (batch, heads, new, size), start = key_states.shape, self._first_visible()
        self.cumulative_length += new
        if self.cumulative_length == new and self._is_exact:
            return key_states, value_states
        tokens, pair = self.cumulative_length - start, list[Tensor]()
        step, rows = Step(self, self.sequences, start, (batch, heads, tokens, size)), []
        for column, element in enumerate(self._elements):
            rows.append(lazy := CachedRows.like(element.expand(batch, -1, tokens, -1)))
            lazy.step, lazy.column, lazy.pair = step, column, pair
        return rows[0], rows[1]

    def read(self, start: int) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values from a token on."""

        def stacked() -> tuple[Tensor, ...]:
            if not self.sequences:
                return tuple(
                    x.expand(0, -1, self.cumulative_length - start, -1) for x in self._elements
                )
            columns = zip(*[self.cache.read(x, start) for x in self.sequences], strict=True)
            return tuple(
                torch.stack([as_kind_of(like, x) for x in rows]).to(like)
                for like, rows in zip(self._elements, columns, strict=True)
            )

        keys, values = without_derivative(stacked, (), (), "a KVCache", self._has_lost_gradients)
        return keys, values

    @property
    def keys(self) -> Tensor | None:
        """A copy of those that the next token may see."""
        return self.read(self._first_visible())[0] if self.is_initialized else None

    @keys.setter
    def keys(self, _: Any) -> NoReturn:
        raise UnsupportedError("the keys and values of this cache change only through its methods")

    @property
    def values(self) -> Tensor | None:
        return self.read(self._first_visible())[1] if self.is_initialized else None

    @values.setter
    def values(self, values: Any) -> None:
        self.keys = values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self._first_visible()
        return self.cumulative_length - start + query_length, start

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def crop(self, tokens_to_remove: int) -> None:
        """The number is zero or negative, as for Transformers' own layers."""
        if tokens_to_remove > 0:
            raise UnsupportedError(f"crop takes minus the tokens to remove, not {tokens_to_remove}")
        length = max(0, self.cumulative_length + int(tokens_to_remove))
        if length < self.cumulative_length:
            for sequence in self.sequences:
                self.cache.truncate(sequence, length)
            self.sequences, self.cumulative_length = [*self.sequences], length

    def batch_select_indices(self, indices: Any) -> None:
        """A row that is selected again is forked. One that is not selected becomes garbage."""
        if self.is_initialized:
            rows = torch.arange(len(self.sequences))[torch.as_tensor(indices).cpu()].tolist()
            unused = dict(enumerate(self.sequences))
            self.sequences = [
                unused.pop(n) if n in unused else self.cache.fork(self.sequences[n]) for n in rows
            ]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.sequences)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: Any) -> Self:
        """A copy shares the pages, so it is cheap to continue one prompt in several ways."""
        other = copy.copy(self)
        other.sequences = [self.cache.fork(sequence) for sequence in self.sequences]
        return other

    def _first_visible(self) -> int:
        """To the next token."""
        return (
            max(0, self.cumulative_length - self.sliding_window + 1) if self.sliding_window else 0
        )

    def _update_densely(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(materialized, self.update(key_states, value_states)))


def can_stay_in_cache(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether these are the keys and values of a layer's latest step, and nothing has read them.

    The mask alone says what several queries see of a sliding layer, and that may be more than the
    window. So those get a copy, which is small beside their work.
    """
    if type(k) is not CachedRows or type(v) is not CachedRows or k.step is not v.step or k.pair:
        return False
    (layer, sequences, start, (batch, _, tokens, _)), shape = k.step, q.shape
    is_latest = layer.sequences is sequences and layer.cumulative_length == start + tokens
    fits = shape[0] == batch and (shape[2] == 1 or not layer.is_sliding)
    return is_latest and fits and (k.column, v.column) == (0, 1)


def attend_in_cache(
    q: Tensor, k: CachedRows, v: Any, options: dict[str, Any], label: str, return_lse: bool = False
) -> Any:
    """Takes (batch, heads, length, size), and returns (batch, length, heads, size)."""
    layer, sequences, start, (_, _, tokens, _) = k.step
    if (q_offset := options.pop("q_offset", None)) not in (None, tokens - q.shape[2]):
        options["q_offset"] = start + q_offset
    for name in ("mask", "bias") if start else ():
        if (x := options.get(name)) is not None and x.shape[-1] > 1:
            options[name] = torch.nn.functional.pad(x, (start, 0))
    with layer.cache.runtime.label(label):
        return layer.cache.attention(
            q.transpose(1, 2), sequences, layout="blhd", return_lse=return_lse, **options
        )
