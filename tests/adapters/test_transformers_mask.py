"""The lazy mask equals the one that Transformers makes, however a model reads it."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from startile.transformers import register
from startile.transformers._mask import make_mask

PATTERNS = {
    "causal": {},
    "bidirectional": {
        "mask_function": masking_utils.bidirectional_mask_function,
        "allow_is_causal_skip": False,
    },
    **{
        f"window of {size}": {
            "mask_function": masking_utils.sliding_window_causal_mask_function(size),
            "local_size": size,
        }
        for size in (3, 9, 10)
    },
}
# Queries, keys, and the positions of the first of each.
STEPS = [(9, 9, 0, 0), (1, 9, 8, 0), (4, 9, 5, 0), (4, 9, 0, 0), (1, 9, 4, 0), (2, 4, 7, 5)]
PADDINGS = [None, torch.arange(9) >= torch.tensor([[0], [6], [9]]), torch.eye(3, 9) == 0]


@pytest.fixture(scope="module", autouse=True)
def registered():
    register()


def attend(q, k, v, mask, **keywords):
    return AttentionInterface()["startile"](torch.nn.Identity(), q, k, v, mask, **keywords)[
        0
    ].transpose(1, 2)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_mask_gives_the_same_attention_whether_or_not_it_was_read(pattern, dtype):
    torch.manual_seed(0)
    for step, padding, counter in itertools.product(STEPS, PADDINGS, (int, torch.tensor)):
        queries, keys, q_offset, kv_offset = step
        arguments = PATTERNS[pattern] | {
            "batch_size": 3, "q_length": queries, "kv_length": keys, "kv_offset": kv_offset,
            "q_offset": counter(q_offset), "attention_mask": padding,
        }  # fmt: skip
        q, (k, v) = torch.randn(3, 4, queries, 8), torch.randn(2, 3, 2, keys, 8)
        additive = masking_utils.eager_mask(**arguments)
        weights = (q @ k.repeat_interleave(2, 1).mT / 8**0.5 + additive).softmax(-1)
        if dtype == torch.bool:
            weights = weights * (additive == 0)
        expected = weights @ v.repeat_interleave(2, 1)

        mask = make_mask(dtype=dtype, **arguments)
        assert_close(attend(q, k, v, mask), expected)
        if mask is None:
            assert queries == 1
            continue
        assert mask.dense is None
        assert torch.equal(mask, additive == 0 if dtype == torch.bool else additive)
        assert_close(attend(q, k, v, mask), expected)


@pytest.mark.parametrize("is_read", [False, True])
def test_with_a_position_bias_a_query_that_sees_no_key_gets_what_it_does_on_sdpa(is_read):
    q, k, v = torch.randn(3, 3, 2, 9, 8)
    bias = torch.randn(1, 2, 9, 9)
    lazy, read = (make_mask(3, 9, 9, dtype=torch.bool, attention_mask=PADDINGS[1]) for _ in "ab")
    expected, _ = AttentionInterface()["sdpa"](None, q, k, v, read.clone(), position_bias=bias)
    out = attend(q, k, v, read if is_read else lazy, position_bias=bias)
    assert_close(out, expected.transpose(1, 2))


def test_attention_sees_what_a_model_wrote_into_its_mask():
    mask = make_mask(1, 3, 3, dtype=torch.bool)
    mask[0, 0, 0] = True
    mask[:, :, 2].logical_not_()
    values = torch.eye(3)[None, None]  # The output is then the weights.
    weights = attend(torch.zeros(1, 1, 3, 3), values, values, mask)[0, 0]
    assert (weights > 0).tolist() == [[True, True, True], [True, True, False], [False] * 3]


@pytest.mark.parametrize(
    "read",
    [
        copy.copy,
        copy.deepcopy,
        lambda mask: mask.data,
        lambda mask: mask.contiguous(),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.cat(tensors=[mask]),
        lambda mask: torch.zeros(1) + mask,
        lambda mask: torch.zeros(1, 1, 3, 3).copy_(mask),
        torch.as_tensor,
        lambda mask: torch.asarray(mask, copy=True),
        lambda mask: torch.as_tensor(mask, dtype=torch.float64).float(),
        torch.jit.CompilationUnit("def add(mask):\n    return mask[:, :] + 0\n").add,
        torch.compile(lambda mask: mask + 0, fullgraph=True, backend="eager"),
    ],
)
def test_every_way_to_read_a_mask(read):
    assert torch.equal(
        read(make_mask(1, 3, 3, dtype=torch.float32)), masking_utils.eager_mask(1, 3, 3)
    )


def test_a_padded_causal_mask_takes_memory_linear_in_its_length():
    length = 2**20  # A byte for each pair would be a terabyte.
    mask = AttentionMaskInterface()["startile"](
        batch_size=1, q_length=length, kv_length=length,
        attention_mask=torch.arange(length)[None] >= 5,
    )  # fmt: skip
    assert mask.contiguous().shape == (1, 1, length, length)
    assert mask.uniform_rows.sum() == 5
