"""The conformance cases of ONNX's Attention operator, with all four of its outputs."""

import importlib
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import startile
from oracle import dense
from startile.codelets import qk
from startile.codelets.declarations import with_program
from startile.codelets.options.mods import Mods
from startile.kernels.tile import Visibility

INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
OUTPUTS = ("Y", "present_key", "present_value", "qk_matmul_output")
RAW, CAPPED, MASKED, WEIGHTS = range(4)
"""What the fourth output holds."""


@dataclass
class Case:
    name: str
    qkv: tuple
    options: dict
    outputs: dict
    mode: int
    rtol: float
    atol: float

    @classmethod
    def of(cls, case):
        (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        given = by_role(INPUTS, node.input, inputs)
        expected = by_role(OUTPUTS, node.output, outputs)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        heads, kv_heads = (attributes.pop(name, None) for name in ("q_num_heads", "kv_num_heads"))
        q, k, v = bhld(given["Q"], heads), bhld(given["K"], kv_heads), bhld(given["V"], kv_heads)
        expected["Y"] = bhld(expected["Y"], heads)

        sides = (attributes.pop(f"{side}_window_size", -1) for side in ("left", "right"))
        options = {
            "causal": bool(attributes.pop("is_causal", 0)),
            "scale": attributes.pop("scale", None),
            "softcap": attributes.pop("softcap", 0) or None,
            "window": tuple(None if side < 0 else side for side in sides),
            "q_offset": 0,
        }
        if "past_key" in given:
            k = np.concatenate([given["past_key"], k], axis=2)
            v = np.concatenate([given["past_value"], v], axis=2)
            options["q_offset"] = given["past_key"].shape[2]
        if (lengths := given.get("nonpad_kv_seqlen")) is not None:
            options |= {"kv_lens": lengths, "q_offset": "bottom_right"}
        if (mask := given.get("attn_mask")) is not None:
            name, hidden = ("mask", False) if mask.dtype == bool else ("bias", -np.inf)
            options[name] = np.full((*mask.shape[:-1], k.shape[2]), hidden, mask.dtype)
            options[name][..., : mask.shape[-1]] = mask

        mode = attributes.pop("qk_matmul_output_mode", RAW)
        assert attributes.keys() <= {"softmax_precision"}, "an attribute is not translated"
        rtol = 2**-6 if q.dtype.name == "bfloat16" else case.rtol
        return cls(case.name, (q, k, v), options, expected, mode, rtol, case.atol)

    def expect(self, name, ours):
        expected = self.outputs[name]
        assert ours.shape == expected.shape, self.name
        ours, expected = ours.astype(expected.dtype).astype(float), expected.astype(float)
        np.testing.assert_allclose(ours, expected, self.rtol, self.atol, err_msg=self.name)


def by_role(roles, names, arrays):
    present = [role for role, name in zip(roles, names, strict=False) if name]
    return dict(zip(present, arrays, strict=True))


def bhld(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@pytest.fixture(scope="module")
def cases():
    def import_attention_alone(package):  # Importing every operator's cases takes many seconds.
        importlib.import_module(f"{package.__name__}.attention")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node_cases, "import_recursive", import_attention_alone)
        collected = node_cases.collect_testcases("Attention")
    translated = [Case.of(case) for case in collected if "_expanded" not in case.name]
    assert len(translated) >= 93
    return translated


def having_scores(cases, *modes):
    chosen = [case for case in cases if "qk_matmul_output" in case.outputs and case.mode in modes]
    assert {case.mode for case in chosen} == set(modes)
    return chosen


both_forms = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
all_tiles = pytest.mark.parametrize("tile", [None, (1, 1), (2, 2), (3, 3)], ids=str)


def test_the_oracle_conforms(cases):
    for case in cases:
        case.expect("Y", dense(*case.qkv, **case.options)[0])


def test_the_cache_that_is_attended_to_is_the_present_one(cases):
    cached = [case for case in cases if "present_key" in case.outputs]
    assert cached
    for case in cached:
        case.expect("present_key", case.qkv[1])
        case.expect("present_value", case.qkv[2])


@both_forms
@all_tiles
def test_the_output(rt, cases, tile, fuse):
    for case in cases:
        out = startile.attention(*case.qkv, **case.options, tile=tile, fuse=fuse)
        assert out.dtype == case.outputs["Y"].dtype
        case.expect("Y", out)


@both_forms
@all_tiles
def test_the_weights(rt, cases, tile, fuse):
    for case in having_scores(cases, WEIGHTS):
        q, k, _ = case.qkv
        identity = np.broadcast_to(np.eye(k.shape[2], dtype=k.dtype), (*k.shape[:3], k.shape[2]))
        weights = startile.attention(q, k, identity, **case.options, tile=tile, fuse=fuse)
        case.expect("qk_matmul_output", weights)


@all_tiles
def test_the_scores(rt, cases, tile):
    for case in having_scores(cases, RAW, CAPPED, MASKED):
        (q, k, _), options = case.qkv, case.options
        assert not {"mask", "kv_lens"} & options.keys()
        assert options["window"] == (None, None)
        shape = (*q.shape[:3], k.shape[2])
        whole, args = Visibility(*shape[2:]), {"scale": options["scale"] or q.shape[3] ** -0.5}
        mods = Mods.of(None, options["softcap"] or None, False) if case.mode >= CAPPED else None
        args |= mods.args if mods else {}
        if case.mode == MASKED and options["causal"]:
            whole = whole._replace(high=options["q_offset"])
        biases = (
            [rt.register(np.broadcast_to(options["bias"], shape))] if case.mode == MASKED else []
        )

        hq, hk, scores = rt.register(q), rt.register(k), rt.empty(shape, "f4")
        steps = zip(shape[2:], tile or shape[2:], strict=True)
        cuts = ([range(n)[i : i + step] for i in range(0, n, step)] for n, step in steps)
        for queries, keys in itertools.product(*cuts):
            i, j = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
            rt.submit(
                with_program(qk, mods and mods.program),
                *(hq[:, :, i], hk[:, :, j], scores[:, :, i, j]),
                *([], [], [bias[:, :, i, j] for bias in biases], [], *[[]] * bool(mods)),
                args=args | whole.tile(queries, keys)._asdict(),
            )
        # Beyond the diagonal, `qk` leaves anything at all.
        seen = np.tri(*shape[2:], min(whole.high, shape[3]), dtype=bool)
        case.expect("qk_matmul_output", np.where(seen, scores.read(), -np.inf))
