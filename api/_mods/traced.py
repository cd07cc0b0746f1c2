"""The stand-ins that a traced function computes with. They act as tensors and as NumPy's arrays.

A value is one number, or a short *row* of them. `torch.compile` runs this code while it traces a
model, so it keeps to plain Python.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from startile._io.pytorch import is_being_compiled
from startile._mods import names
from startile.kernels.expressions import functions, rows
from startile.kernels.expressions.building import Builder, Expr, reduced
from startile.kernels.expressions.program import MOST_NODES
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.data.arrays import imported_torch

MOST_IN_A_ROW = 256

_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}


class Extreme(NamedTuple):
    """What PyTorch's `max` and `min` give along an axis."""

    values: "Traced"
    indices: "Traced"


class Trace:
    """A program in the making, with the numbers and the arrays that its functions captured."""

    def __init__(self, dtypes: dict[str, Any], device: Any) -> None:
        self.dtypes, self.device = dtypes, device
        """What its values say that they have."""
        self.builder = Builder()
        self.arrays: list[Any] = []
        self.numbers: dict[str, list[Any]] = {"int": [], "real": []}
        self.subject = ""
        """The name of the function that is running, for errors."""
        self._had_gradients = _has_gradients()

    def unsupported(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"{self.subject} {problem}")

    def lift(self, x: Any) -> "Traced":
        """Any number but a bool is an argument of the program, so it can change with no new one."""
        if isinstance(x, Traced):
            if x.trace is not self:
                raise self.unsupported("uses a value that it kept from an earlier call")
            return x
        x = x.item() if isinstance(x, np.generic) else x
        if isinstance(x, bool):
            return Traced(self, [self.builder.literal(x)])
        if kind := names.kind_of_number(x):
            if type(x) is int and not -(2**63) <= x < 2**63:
                raise ArgumentError(f"{self.subject} uses {x}, which does not fit in 64 bits")
            self.numbers[kind].append(x)
            place = str(len(self.numbers[kind]) - 1)
            return Traced(self, [self.builder.node("number", kind, detail=place)])
        if isinstance(x, np.ndarray) and is_being_compiled():
            x = imported_torch().from_numpy(x)
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            return Indexed(self, x, [slice(None)] * len(x.shape))
        raise self.unsupported(f"computes with a {type(x).__name__}, which is no number or array")

    def number_of(self, array: Any) -> int:
        for n, known in enumerate(self.arrays):
            if known is array:
                return n
        self.arrays.append(array)
        return len(self.arrays) - 1

    def call(self, given_name: str, *args: Any, **kwargs: Any) -> Any:
        """The function or method of that name in PyTorch or NumPy."""
        if len(self.builder.lines) > MOST_NODES:
            raise self.unsupported(f"has over {MOST_NODES:,} operations")
        if _has_gradients() != self._had_gradients:
            raise self.unsupported(
                f"calls {given_name} under no_grad or in an autograd.Function, which would change "
                "its gradient: use detach() and plain operations"
            )
        if kwargs.get("out") is not None:
            raise self.unsupported(f"calls {given_name} with out=, but may change no array")
        name, is_reflected = names.canonical(given_name)
        if kwargs.pop("inplace", False):
            return args[0].assign(self.call(given_name, *args, **kwargs))
        kwargs = {names.KEYWORDS.get(x, x): y for x, y in kwargs.items() if x not in names.IGNORED}
        try:
            return self._call(name, args[::-1] if is_reflected else args, kwargs)
        except ArgumentTypeError:
            raise
        except TypeError as error:
            problem = str(error).rpartition("() ")[2]
            raise self.unsupported(
                f"calls {given_name} in a way that is not supported: {problem}"
            ) from None

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in ("max", "min"):
            if "other" in kwargs or (len(args) == 2 and not isinstance(args[1], int)):
                name = {"max": "maximum", "min": "minimum"}[name]
            elif (len(args) > 1 or "dim" in kwargs) and not isinstance(
                self.dtypes["int"], np.dtype
            ):
                index = self._reduce("arg" + name, *args, **kwargs)
                best = rows.first_extreme(self.lift(args[0]).items, name)[0]
                return Extreme(Traced(self, [best], index.ndim > 0), index)
            else:
                name = "a" + name
        if name == "pow" and functions.is_few_factors(args[1]):
            return self._elementwise(lambda x: functions.power(x, args[1]), args[:1], kwargs)
        if name in functions.FUNCTIONS:
            return self._elementwise(functions.FUNCTIONS[name], args, kwargs)
        if name == "getitem" or (name == "take" and len(args[0].shape) == 1 and not kwargs):
            return self._index(*args)
        if name == "embedding":
            return self._embedding(*args, **kwargs)
        if name == "dot":
            return self._reduce("sum", self._call("mul", args, kwargs))
        if name in rows.REDUCTIONS:
            return self._reduce(name, *args, **kwargs)
        if name in names.CASTS or name in ("to", "type", "type_as", "astype"):
            x = self.lift(args[0])
            kind = names.CASTS.get(name) or names.kind_asked_for([*args[1:], *kwargs.values()])
            if kind is None or kind == x.items[0].kind:
                return x
            return Traced(self, [item.to(kind) for item in x.items], x.ndim > 0)
        if name in _FILLS or name in ("full_like", "new_full"):
            return self._fill(name, *args, **kwargs)
        if name in ("clone", "copy"):
            return self._call("positive", args[:1], {})
        if name in ("unsqueeze", "squeeze", "contiguous"):
            x = self.lift(args[0])
            is_row = {"unsqueeze": True, "squeeze": len(x.items) > 1}.get(name, x.ndim > 0)
            if name != "unsqueeze" or not x.ndim:
                return x.view_of(slice(None), is_row)
        raise self.unsupported(
            f"calls {name}, which is not in the language of score and mask functions: see "
            "docs/flex-attention.md"
        )

    def _index(self, array: Any, key: Any) -> "Traced":
        return self.lift(array)[key]

    def _embedding(self, input: Any, weight: Any, **options: Any) -> "Traced":
        if given := [
            name
            for name, x in options.items()
            if name != "norm_type" and x is not None and x is not False
        ]:
            raise TypeError(f"it has {given[0]}")
        return self._index(weight, input)

    def _elementwise(
        self, function: Callable[..., Expr], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> "Traced":
        given = [*args, *kwargs.values()]
        given = [x if x is None or isinstance(x, str) else self.lift(x) for x in given]
        results = []
        for values in self.broadcast([x.items if isinstance(x, Traced) else [x] for x in given]):
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            results.append(function(*values[: len(args)], **keywords))
        return Traced(self, results, any(isinstance(x, Traced) and x.ndim > 0 for x in given))

    def broadcast(self, given: list[list[Any]]) -> list[list[Any]]:
        """The first item of each row, then the second, and so on. A lone item is repeated."""
        length = max([1, *(lengths := [len(row) for row in given])])
        if any(n not in (1, length) for n in lengths):
            raise ArgumentError(f"{self.subject} combines rows of the lengths {lengths}")
        return [[row[n % len(row)] for row in given] for n in range(length)]

    def _reduce(self, name: str, x: Any, dim: Any = None, keepdim: bool = False) -> "Traced":
        if dim not in (None, 0, -1):
            raise TypeError(f"a row has one axis, and dim is {dim}")
        return Traced(self, [rows.REDUCTIONS[name](self.lift(x).items)], keepdim)

    def _fill(self, name: str, like: "Traced", *args: Any, **kwargs: Any) -> "Traced":
        """One value, which will broadcast to whatever size was asked for."""
        kind = names.kind_asked_for([kwargs.get("dtype")]) or like.items[0].kind
        if name in _FILLS:
            return Traced(self, [self.builder.literal(_FILLS[name]).to(kind)])
        value = self.lift(kwargs["fill_value"] if "fill_value" in kwargs else args[-1])
        return Traced(self, [x.to(kind) for x in value.items], value.ndim > 0)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.trace.call(name, self, *others)


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: self.assign(self.trace.call(name, self, other))


class Traced:
    __array_priority__ = 1000

    def __init__(self, trace: Trace, items: list[Expr], is_row: bool = False) -> None:
        self.trace, self._is_row = trace, is_row
        self._cells = [[item] for item in items]
        """A view shares these, so that `+=` on either changes both."""

    @property
    def items(self) -> list[Expr]:
        return [cell[0] for cell in self._cells]

    def assign(self, value: "Traced") -> "Traced":
        """Change this value in place, under all its names."""
        cells = self._cells if len(self.items) == len(value.items) else []
        if not cells:
            raise ArgumentError(f"{self.trace.subject} changes a value's shape in place")
        for cell, item in zip(cells, value.items, strict=True):
            cell[0] = item
        return self

    def view_of(self, part: slice, is_row: bool) -> "Traced":
        view = Traced(self.trace, self.items, is_row)
        view._cells = self._cells[part]
        return view

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._cells),) if self._is_row else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.trace.dtypes[self.items[0].kind]

    @property
    def device(self) -> Any:
        return self.trace.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def index_into(self, tensor: Any, key: Any) -> "Traced":
        """`tensor[key]`, where the key holds this value."""
        return self.trace.lift(tensor)[key]

    def where(self, condition: Any, other: Any) -> Any:
        return self.trace.call("where", condition, self, other)

    def __getitem__(self, key: Any) -> "Traced":
        parts = [x for x in (key if isinstance(key, tuple) else (key,)) if x is not Ellipsis]
        if not parts or (parts[0] is None and not self.ndim):
            return self.view_of(slice(None), bool(parts or self.ndim))
        if len(parts) > 1 or not self.ndim or not isinstance(parts[0], int | slice):
            raise self.trace.unsupported(
                "indexes a value that it computed. Only a captured array takes a traced index, and "
                "a computed row takes one Python integer or slice"
            )
        if isinstance(parts[0], slice):
            return self.view_of(parts[0], True)
        index = range(len(self))[parts[0]]
        return self.view_of(slice(index, index + 1), False)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise self.trace.unsupported("assigns to an item: use where")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __iter__(self) -> Iterator["Traced"]:
        return iter([self[n] for n in range(len(self))])

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError(
                f"{self.trace.subject} takes the length of a traced number, as making an array or "
                "a tensor of it does: use the number itself"
            )
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.trace.call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = names.name_of(function), kwargs or {}
        if name == "Tensor.where":
            name, args = "where", (args[1], args[0], *args[2:])
        return _trace_among([*args, *given.values()]).call(name, *args, **given)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.call(name, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.trace.call(function.__name__, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise self.trace.unsupported(
            "uses Python's control flow (if, while, and, or, not, min or max) on a traced value, "
            "which differs from score to score: use where, &, |, ~, minimum or maximum"
        )

    def __float__(self) -> NoReturn:
        raise self.trace.unsupported(
            "needs a traced value as a Python number or an array, as item(), int(), the module "
            "math and indexing a list do. Use PyTorch's or NumPy's functions, and index only "
            "arrays that were made before the call"
        )

    __int__ = __index__ = item = __float__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.__float__()

    __add__, __radd__ = _operator("add"), _operator("__radd__")
    __sub__, __rsub__ = _operator("sub"), _operator("__rsub__")
    __mul__, __rmul__ = _operator("mul"), _operator("__rmul__")
    __truediv__, __rtruediv__ = _operator("div"), _operator("__rtruediv__")
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("__rfloordiv__")
    __mod__, __rmod__ = _operator("%"), _operator("__rmod__")
    __pow__, __rpow__ = _operator("pow"), _operator("__rpow__")
    __and__, __rand__ = _operator("&"), _operator("__rand__")
    __or__, __ror__ = _operator("|"), _operator("__ror__")
    __xor__, __rxor__ = _operator("^"), _operator("__rxor__")
    __lshift__, __rlshift__ = _operator("<<"), _operator("__rlshift__")
    __rshift__, __rrshift__ = _operator(">>"), _operator("__rrshift__")
    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("sub"), _in_place("mul")
    __itruediv__, __ifloordiv__, __imod__ = _in_place("div"), _in_place("//"), _in_place("%")
    __iand__, __ior__, __ixor__ = _in_place("&"), _in_place("|"), _in_place("^")
    __ipow__, __ilshift__, __irshift__ = _in_place("pow"), _in_place("<<"), _in_place(">>")
    __matmul__, __rmatmul__ = _operator("dot"), _operator("dot")
    __lt__, __le__, __gt__, __ge__ = (_operator(name) for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __pos__ = _operator("neg"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("~")
    __hash__ = object.__hash__


class Indexed(Traced):
    """A captured array with some of its axes indexed. Nothing is loaded until it is used."""

    def __init__(self, trace: Trace, array: Any, indices: list[Any]) -> None:
        """Each index is a traced value, or a slice for an axis that is left."""
        super().__init__(trace, [])
        self._array, self._indices = array, indices

    @property
    def shape(self) -> tuple[int, ...]:
        pairs = zip(self._indices, self._array.shape, strict=True)
        left = [
            n if x == slice(None) else len(range(n)[x]) for x, n in pairs if isinstance(x, slice)
        ]
        lengths = [len(x) for x in self._indices if isinstance(x, Traced) and x.ndim]
        return (*left, max(lengths)) if lengths else (*left,)

    @property
    def dtype(self) -> Any:
        return self._array.dtype

    def __getitem__(self, key: Any) -> Traced:
        left = [axis for axis, x in enumerate(self._indices) if isinstance(x, slice)]
        parts = [*key] if isinstance(key, tuple) else [key]
        is_whole = all(self._indices[axis] == slice(None) for axis in left)
        is_loadable = is_whole and 0 < len(left) == self.ndim and (self.ndim > 1 or not self._cells)
        if not is_loadable or any(x is None for x in parts):
            return super().__getitem__(key)
        for n, part in enumerate(parts):
            if part is Ellipsis:
                parts[n : n + 1] = [slice(None)] * (len(left) - len(parts) + 1)
                break
        if len(parts) > len(left):
            problem = f"gives {len(parts)} indices to an array of {len(left)} axes"
            raise ArgumentError(f"{self.trace.subject} {problem}")
        indices = [*self._indices]
        for axis, part in zip(left, parts, strict=False):
            # A copy, which a later `+=` on the index leaves alone.
            indices[axis] = part if isinstance(part, slice) else +self.trace.lift(part)
        return Indexed(self.trace, self._array, indices)

    @property
    def items(self) -> list[Expr]:
        loads = self._loads()  # Each function that uses them needs their checks.
        self._cells = self._cells or [[item] for item in loads]
        return [cell[0] for cell in self._cells]

    def _loads(self) -> list[Expr]:
        trace, shape, builder = self.trace, self.shape, self.trace.builder
        if len(shape) > 1 or not 0 < (shape or (1,))[0] <= MOST_IN_A_ROW:
            raise trace.unsupported(
                f"computes with a part of shape {shape} of a captured array: index it down to one "
                f"number, or to a row of up to {MOST_IN_A_ROW}"
            )
        if (kind := names.kind_of_dtype(self._array.dtype)) is None:
            raise ArgumentTypeError(
                f"{trace.subject} captures an array of {self._array.dtype}: cast it to bool, or to "
                "an integer or float type"
            )
        array, columns = trace.number_of(self._array), []
        # A kernel sees an array of no axes as a row of one.
        for axis, index in enumerate(self._indices or [None]):
            if isinstance(index, Traced):
                if (given := index.items)[0].kind != "int":
                    raise trace.unsupported(
                        "indexes an array with a bool or a float: cast it to int64"
                    )
                columns.append([builder.index(array, axis, x) for x in given])
            else:  # One check serves the whole row.
                places = range(1) if index is None else range(self._array.shape[axis])[index]
                fits = builder.length(array, axis) > max(places[0], places[-1])
                columns.append([(builder.literal(n), fits) for n in places])
        loads = []
        for checked in trace.broadcast(columns):
            builder.require(is_there := reduced(Expr.__and__, [fits for _, fits in checked]))
            loads.append(builder.load(array, kind, is_there, [index for index, _ in checked]))
        return loads


def _trace_among(values: Sequence[Any]) -> Trace:
    flat = [x for value in values for x in (value if isinstance(value, tuple | list) else [value])]
    return [x.trace for x in flat if isinstance(x, Traced)][0]  # noqa: RUF015


def _has_gradients() -> bool:
    return (torch := imported_torch()) is not None and torch.is_grad_enabled()
