"""Every form in which ONNX Runtime might be at its best: one operator, with its buffers bound."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnxruntime
import torch
from method import Side
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from speed.problem import Form, Forms, Problem

ELEMENT_TYPES = {
    torch.float64: TensorProto.DOUBLE,
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
}
MICROSOFT = "com.microsoft"
SPIN_MICROSECONDS = 2000
"""Long enough to bridge two calls, and short enough to end before the next side's turn."""


def forward(problem: Problem) -> Forms:
    # The others skip no hidden key and hold every score, so fall ever further behind with length.
    if problem.window or (problem.causal and problem.q.shape[2] > 4096):
        return {"GroupQueryAttention": group_query(problem)}
    dtype, ungrouped = problem.q.dtype, problem.folded()
    if dtype == torch.float64:
        # No operator has such a kernel. This one expands into others, and rounds its scale.
        scaled = replace(problem, q=problem.q * problem.q.shape[-1] ** -0.5)
        return {"Attention": _standard(scaled, scale=1.0)}
    forms = {}
    if dtype != torch.bfloat16:
        forms |= {"Attention": _standard(ungrouped), "GroupQueryAttention": group_query(problem)}
    if dtype == torch.float32:
        return forms | {"MultiHeadAttention": _multi_head(ungrouped)}
    return forms | {
        "MultiHeadAttention in float32": _multi_head(ungrouped, widen=True),
        "GroupQueryAttention in float32": group_query(problem, widen=True),
    }


def group_query(p: Problem, widen: bool = False) -> Form:
    """It appends the new keys and values to a cache, which it shares with its output."""
    heads, queries, keys = p.q.shape[1], p.q.shape[2], p.k.shape[2]
    inputs = {
        "q": _heads_last(p.q),
        "k": _heads_last(p.k[:, :, -queries:]),
        "v": _heads_last(p.v[:, :, -queries:]),
    }
    caches = (p.k, p.v) if queries < keys else (p.k.clone(), p.v.clone())
    k, v = (x.float() if widen else x for x in caches)
    last, total = torch.tensor([keys - 1], dtype=torch.int32), torch.tensor(keys, dtype=torch.int32)
    state = {"past_k": k, "past_v": v, "last": last, "total": total}
    node = helper.make_node(
        "GroupQueryAttention", [*inputs, *state], ["out", "present_k", "present_v"],
        domain=MICROSOFT, num_heads=heads, kv_num_heads=p.k.shape[1],
        causal=int(p.causal or queries == 1), local_window_size=p.window or -1,
    )  # fmt: skip
    out = torch.empty_like(inputs["q"])
    nodes = _in_float32(node, p.q.dtype) if widen else [node]
    call = bound(nodes, inputs | state, {"out": out, "present_k": k, "present_v": v})
    return Form(call, lambda _: _heads_second(out, heads))


def _multi_head(p: Problem, widen: bool = False) -> Form:
    heads = p.q.shape[1]
    inputs = {"q": _heads_last(p.q), "k": p.k, "v": p.v}
    node = helper.make_node(
        "MultiHeadAttention", [*inputs], ["out"],
        domain=MICROSOFT, num_heads=heads, unidirectional=int(p.causal),
    )  # fmt: skip
    out = torch.empty_like(inputs["q"])
    call = bound(_in_float32(node, p.q.dtype) if widen else [node], inputs, {"out": out})
    return Form(call, lambda _: _heads_second(out, heads))


def _standard(p: Problem, scale: float | None = None) -> Form:
    node = helper.make_node("Attention", [*"qkv"], ["out"], is_causal=int(p.causal), scale=scale)
    out = torch.empty_like(p.q)
    return Form(bound([node], {"q": p.q, "k": p.k, "v": p.v}, {"out": out}), lambda _: out)


def matmul(a: Tensor, b: Tensor) -> Side:
    """With `b` a constant, which is packed once and not in every call."""
    node = helper.make_node("MatMul", ["a", "b"], ["out"])
    out = a.new_empty(len(a), b.shape[1])
    return bound([node], {"a": a}, {"out": out}, [numpy_helper.from_array(b.numpy(), "b")])


def bound(
    nodes: list[NodeProto],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    constants: Sequence[TensorProto] = (),
) -> Side:
    """A run of the graph that reads and writes these tensors in place."""
    declared = (
        [helper.make_tensor_value_info(n, ELEMENT_TYPES[x.dtype], x.shape) for n, x in side.items()]
        for side in (inputs, outputs)
    )
    model = helper.make_model(
        helper.make_graph(nodes, "benchmark", *declared, constants),
        opset_imports=[helper.make_opsetid("", 24), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=11,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, tensors in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, x in tensors.items():
            assert x.is_contiguous(), name
            bind(name, "cpu", 0, ELEMENT_TYPES[x.dtype], tuple(x.shape), x.data_ptr())

    def run(keep_alive: object = (inputs, outputs)) -> None:  # A binding holds only addresses.
        session.run_with_iobinding(binding)

    return run


def _in_float32(node: NodeProto, dtype: torch.dtype) -> list[NodeProto]:
    """The node, between casts of its first three inputs and its first output."""
    widen = [
        helper.make_node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT)
        for name in node.input[:3]
    ]
    narrow = helper.make_node("Cast", ["wide_out"], [node.output[0]], to=ELEMENT_TYPES[dtype])
    node.input[:3], node.output[0] = [cast.output[0] for cast in widen], "wide_out"
    return [*widen, node, narrow]


def _heads_last(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def _heads_second(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)
