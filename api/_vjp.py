"""`attention_vjp`."""

from collections.abc import Callable
from typing import Any

from startile._arrays import as_kind_of, copy_of, version_of
from startile._attention import KEYWORDS, as_returned, call_for
from startile._call import Gradients, refuse_unknown
from startile.codelets.options import flag
from startile.runtime import Handle, StateError
from startile.runtime.watch import Watch


def attention_vjp(
    q: Any, k: Any, v: Any, *, return_lse: bool = False, out: Any = None, **options: Any
) -> tuple[Any, Callable[..., Gradients]]:
    """What `attention` returns for the same arguments, to rounding, and its gradient function.

    `vjp(dout)` has `dq`, `dk`, `dv`, `dbias` and `dsinks`, and may be called any number of times.
    It reads the inputs again, so leave them as they are: it raises if a handle or a tensor has been
    written since, but cannot tell that of a NumPy array.
    """
    refuse_unknown(options, KEYWORDS)
    wants_lse, call = flag("return_lse", return_lse), call_for(q, k, v, out, options)
    result, stats = call.forward(out, for_backward=not call.repeats_forward)
    returned = as_returned(q, out, result, stats if wants_lse else None)
    # The caller may change their output unseen.
    result, stats = (None, None) if call.repeats_forward else (copy_of(result), stats)
    given = {"q": q, "k": k, "v": v} | options
    versions = {name: version_of(given[name]) for name in call.inputs}
    saved = call.inputs | {"the output": result, "the lse": stats}
    watches = {name: Watch(x) for name, x in saved.items() if isinstance(x, Handle)}

    def vjp(dout: Any, dlse: Any = None) -> Gradients:
        changed = [name for name, watch in watches.items() if watch.written]
        changed += [
            name for name, version in versions.items() if version_of(given[name]) != version
        ]
        if changed:
            raise StateError(
                f"{changed[0]} has been written since attention_vjp saved it, so the gradients "
                "would be wrong: call vjp first, or write to a copy"
            )
        gradients = call.backward(result, stats, dout, dlse)
        pairs = zip(gradients, map(given.get, ("q", "k", "v", "bias", "sinks")), strict=True)
        return Gradients(*(None if x is None else as_kind_of(q, x, like) for x, like in pairs))

    return returned, vjp
