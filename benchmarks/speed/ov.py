"""Every form in which OpenVINO might be at its best: a compiled model, with its buffers bound."""

import functools
from collections.abc import Callable, Sequence

import openvino
import torch
from method import Side
from openvino import Node, Type, opset13
from openvino.op.util import Variable, VariableInfo
from torch import Tensor

from speed.problem import Form, Forms, Problem

VERSION = openvino.__version__.partition("-")[0]
TYPES = {
    torch.float32: Type.f32,
    torch.float16: Type.f16,
    torch.bfloat16: Type.bf16,
    torch.int32: Type.i32,
}
Graph = Callable[..., Node | tuple[Node, list[Node]]]
"""Takes a node for each input. Returns the output, and may add nodes that assign to state."""


def forward(problem: Problem) -> Forms:
    length = problem.q.shape[2]
    if problem.q.dtype == torch.float64:  # Its CPU plugin would compute in float32.
        return {}
    if problem.window:
        return {f"SDPA, blocks of {block}": by_blocks(problem, block) for block in (64, 128)}
    if problem.causal:  # Its own causal form skips no hidden key, and holds the whole mask.
        forms = {"SDPA": sdpa(problem)} if length <= 4096 else {}
        return forms | {f"SDPA in {n} blocks": by_blocks(problem, length // n) for n in (8, 16)}
    folded = problem.folded()
    forms = {"SDPA": sdpa(folded), "matmuls": _matmuls(folded)}
    return forms | ({"SDPA on its own cache": _stateful(problem)} if problem.grouped else {})


def sdpa(p: Problem) -> Form:
    return _attention(_causal if p.causal else opset13.scaled_dot_product_attention, p.q, p.k, p.v)


def matmul(a: Tensor, b: Tensor) -> Side:
    """With `b` a constant, which is packed once and not in every call."""

    def graph(left: Node) -> Node:
        return opset13.matmul(left, opset13.constant(_shared(b)), False, True)

    return _bound(graph, [a], a.new_empty(len(a), len(b)))[0]


def _causal(q: Node, k: Node, v: Node) -> Node:
    return opset13.scaled_dot_product_attention(q, k, v, causal=True)


def _matmuls(p: Problem) -> Form:
    """With q scaled and k transposed beforehand. OpenVINO fuses the three operators."""

    def graph(q: Node, k: Node, v: Node) -> Node:
        weights = opset13.softmax(opset13.matmul(q, k, False, False), 3)
        return opset13.matmul(weights, v, False, False)

    return _attention(graph, p.q * p.q.shape[-1] ** -0.5, p.k.mT, p.v)


def by_blocks(p: Problem, queries: int) -> Form:
    forms = [_attention(opset13.scaled_dot_product_attention, *x) for x in p.blocks(queries)]
    return Form(
        lambda: [form.call() for form in forms],
        lambda _: torch.cat([form.read(None) for form in forms], dim=2),
    )


def _stateful(p: Problem) -> Form:
    """Decoding as its language models do it. Each call appends one more key, which over a run adds
    about 1% to the work."""
    heads, kv_heads, size = p.q.shape[1], p.k.shape[1], p.q.shape[3]

    def graph(q: Node, k: Node, v: Node, beams: Node) -> tuple[Node, list[Node]]:
        repeated, assignments = [], []
        for name, new in (("k", k), ("v", v)):
            info = VariableInfo()
            info.variable_id, info.data_shape, info.data_type = name, new.partial_shape, dtype
            empty = opset13.constant(torch.empty(1, kv_heads, 0, size).numpy(), dtype)
            past = opset13.gather(opset13.read_value(empty, state := Variable(info)), beams, 0)
            cache = opset13.concat([past, new], 2)
            assignments.append(opset13.assign(cache, state))
            ones = opset13.constant(torch.ones(1, 1, heads // kv_heads, 1, 1).numpy(), dtype)
            groups = opset13.multiply(opset13.unsqueeze(cache, 2), ones)
            repeated.append(opset13.reshape(groups, [0, heads, -1, size], True))
        return opset13.scaled_dot_product_attention(q, *repeated), assignments

    dtype, out = TYPES[p.q.dtype], torch.empty_like(p.q)
    inputs = [p.q, p.k[:, :, -1:], p.v[:, :, -1:], torch.zeros(1, dtype=torch.int32)]
    call, request = _bound(graph, inputs, out, open_axes=(0, 2))
    for state in request.query_state():
        state.state = _shared(getattr(p, state.name)[:, :, :-1].contiguous())
    return Form(call, lambda _: out)


def _attention(graph: Graph, *inputs: Tensor) -> Form:
    out = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    return Form(_bound(graph, inputs, out)[0], lambda _: out)


def _bound(
    graph: Graph, inputs: Sequence[Tensor], out: Tensor, open_axes: tuple[int, ...] = ()
) -> tuple[Side, openvino.InferRequest]:
    """A run of the graph that reads copies of `inputs`, and writes `out` in place."""
    inputs = [x.contiguous() for x in inputs]
    shapes = (tuple(-1 if n in open_axes else m for n, m in enumerate(x.shape)) for x in inputs)
    signature = tuple(zip(shapes, (x.dtype for x in inputs), strict=True))
    request = _compiled(graph, signature).create_infer_request()
    for n, x in enumerate(inputs):
        request.set_input_tensor(n, _shared(x))
    request.set_output_tensor(0, _shared(out))

    def run(keep_alive: object = (inputs, out)) -> None:  # A request holds only addresses.
        request.infer(share_outputs=True)

    return run, request


@functools.lru_cache(8)
def _compiled(graph: Graph, signature: tuple) -> openvino.CompiledModel:
    parameters = [opset13.parameter(list(shape), TYPES[dtype]) for shape, dtype in signature]
    built = graph(*parameters)
    out, assignments = built if isinstance(built, tuple) else (built, [])
    dtype = TYPES[signature[0][1]]
    if dtype == Type.f16 and "FP16" not in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        dtype = Type.f32  # It would take bfloat16, and be ten times less accurate.
    settings = {
        "INFERENCE_PRECISION_HINT": dtype,  # By default it would narrow float32 to bfloat16,
        "KV_CACHE_PRECISION": dtype,  # and its cache to 8 bits.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the other sides use too.
    }
    model = openvino.Model([opset13.result(out)], assignments, parameters)
    return _core().compile_model(model, "CPU", settings)


_core = functools.cache(openvino.Core)


def _shared(x: Tensor) -> openvino.Tensor:
    return openvino.Tensor(x.view(torch.uint8).numpy(), openvino.Shape([*x.shape]), TYPES[x.dtype])
