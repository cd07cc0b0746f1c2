"""`matmul`: a tiled matrix product, on the CPU or a photonic chip."""

from typing import Any

from startile._io.arrays import as_input, as_kind_of, new_like, on_runtime
from startile._io.pytorch import (
    is_being_compiled,
    is_traced,
    needs_autograd,
    profiled,
    uncompiled,
)
from startile._ops.registered import RegisteredArrays, runtime_of
from startile.codelets.matmul import submit_matmul
from startile.codelets.options.shapes import check_float
from startile.codelets.photonic.route import Route
from startile.runtime import ArgumentError, ArgumentTypeError, Runtime, UnsupportedError
from startile.runtime.base.checks import shown


def matmul(
    a: Any,
    b: Any,
    *,
    on: str | None = None,
    tolerance: float | None = None,
    runtime: Runtime | None = None,
) -> Any:
    """a @ b for two matrices, on the CPU or a photonic device. Returns the kind that `a` is.

    Args:
        on: "cpu", "photonic", or None for either.
        tolerance: the relative L2 error to accept. Without it, or `on="photonic"`, it is exact.
    """
    if needs_autograd(a, b):
        raise UnsupportedError("matmul has no gradient: detach the tensors")
    if is_being_compiled():
        return uncompiled(matmul)(a, b, on=on, tolerance=tolerance, runtime=runtime)
    if is_traced(a, b):
        raise UnsupportedError(
            "matmul is not a PyTorch operator, so it cannot be traced or transformed, or take meta "
            "tensors or a tensor subclass: use torch.matmul there"
        )
    left, right = as_input("a", a), as_input("b", b)
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise ArgumentError(
            f"a is {left.shape} and b is {right.shape}: they must be (m, k), (k, n)"
        )
    if left.dtype != right.dtype:
        raise ArgumentTypeError(f"a and b must have one dtype, not {left.dtype} and {right.dtype}")
    check_float("a and b have", left.dtype)
    if not isinstance(on, str | None) or on not in (None, "cpu", "photonic"):
        raise ArgumentError(f"on={shown(on)}, and matmul runs on 'cpu' or 'photonic'")
    runtime = runtime_of((left, right), runtime)
    route = Route.of(runtime, on, tolerance, {"matmul": left.shape[1]})
    left, right = on_runtime(runtime, left), on_runtime(runtime, right)
    out = new_like(left, (left.shape[0], right.shape[1]), left.dtype)
    with profiled("matmul"), RegisteredArrays(runtime) as registered:
        factors = registered.handle("a", left), registered.handle("b", right)
        product = registered.result("out", out)
        submit_matmul(registered.submitter(is_small=False), *factors, product, route)
        registered.wait_for([product])
    return as_kind_of(a, out)
