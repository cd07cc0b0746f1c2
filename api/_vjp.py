"""`attention_vjp`."""

from collections.abc import Callable
from typing import Any

from startile._arrays import as_kind_of, copy_of
from startile._attention import KEYWORDS, as_returned, call_for
from startile._call import Gradients, refuse_unknown
from startile._saved import SavedInputs
from startile.codelets.options import flag
from startile.runtime import Handle


def attention_vjp(
    q: Any, k: Any, v: Any, *, return_lse: bool = False, out: Any = None, **options: Any
) -> tuple[Any, Callable[..., Gradients]]:
    """What `attention` returns for the same arguments, to rounding, and its gradient function.

    `vjp(dout, dlse=None)` gives the gradients of sum(out * dout) + sum(lse * dlse), as `dq`, `dk`,
    `dv`, `dbias` and `dsinks`. It may be called any number of times. If an input has changed since,
    it either raises `StateError` or still gives the gradients of this call.
    """
    refuse_unknown(options, KEYWORDS)
    wants_lse, call = flag("return_lse", return_lse), call_for(q, k, v, out, options)
    result, stats = call.forward(out, for_backward=not call.repeats_forward)
    returned = as_returned(q, out, result, stats if wants_lse else None)

    saved = SavedInputs(call.runtime)
    call.inputs = {
        name: saved.save(name, x, call.parts_of(name)) for name, x in call.inputs.items()
    }
    if call.repeats_forward:
        result = stats = None
    if isinstance(stats, Handle):  # The returned lse is a view of it.
        stats = saved.save("the lse", stats)
    if result is not None:  # The output is the caller's to change.
        result = saved.save("the output", result) if isinstance(result, Handle) else copy_of(result)
    inputs = q, k, v, options.get("bias"), options.get("sinks")

    def vjp(dout: Any, dlse: Any = None) -> Gradients:
        saved.check()
        pairs = zip(call.backward(result, stats, dout, dlse), inputs, strict=True)
        return Gradients(*(None if x is None else as_kind_of(q, x, like) for x, like in pairs))

    return returned, vjp
