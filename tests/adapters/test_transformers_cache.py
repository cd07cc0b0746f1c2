"""`startile.transformers.Cache` against the stock cache, and continuous batching against "sdpa"."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import startile
from startile.transformers import Cache, register
from startile.transformers._cache import PagedLayer
from tiny_models import DECODER, LEFT_PADDED, TOKENS, tiny

PAGE_BYTES = 256 * 2 * 16 * 4
LONG = TOKENS.repeat(1, 25)
"""Prompts that end just before their first page does."""
WAYS = {
    "greedy": {"input_ids": LONG[:1], "max_new_tokens": 20},
    "padded": {"input_ids": TOKENS, "attention_mask": LEFT_PADDED, "max_new_tokens": 12},
    "beams": {
        "input_ids": LONG[:2], "attention_mask": LEFT_PADDED[:2].repeat_interleave(25, 1),
        "num_beams": 3, "max_new_tokens": 20,
    },
    "chunks": {"input_ids": TOKENS, "prefill_chunk_size": 4, "max_new_tokens": 3},
    "lookup": {"input_ids": LONG[:1], "prompt_lookup_num_tokens": 4, "max_new_tokens": 20},
}  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def registered():
    register()


@pytest.fixture
def copies(monkeypatch):
    """The first token of each copy that a layer has made of its keys."""
    made, read = [], PagedLayer.read
    monkeypatch.setattr(PagedLayer, "read", lambda x, start: made.append(start) or read(x, start))
    return made


def generate(model, cache=None, **how):
    given = {} if cache is None else {"cache": cache}
    return model.generate(
        do_sample=False, return_dict_in_generate=True, output_logits=True, **given, **how
    )


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_it_gives_the_stock_caches_tokens(rt, copies, kind, way):
    model = tiny(kind)
    ours = generate(model, Cache(model.config), **WAYS[way])
    assert_same(ours, generate(tiny(kind, "eager"), **WAYS[way]))
    assert not copies or (kind != "llama" and way in ("chunks", "lookup"))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_assisted_generation(rt, kind):
    model, assistant = tiny(kind), tiny(kind, num_hidden_layers=1)
    assistant.generation_config.assistant_confidence_threshold = 0.0
    how = {"input_ids": TOKENS[:1], "max_new_tokens": 80}
    ours = generate(model, Cache(model.config), assistant_model=assistant, **how)
    assert torch.equal(ours.sequences, generate(model, **how).sequences)


def test_it_goes_in_past_key_values_too(rt):
    model = tiny("llama")
    with pytest.warns(FutureWarning, match="past_key_values"):
        generate(model, past_key_values=(cache := Cache(model.config)), **WAYS["padded"])
    assert cache.get_seq_length() == 21


def test_bfloat16_is_stored_as_it_is(rt):
    model = tiny("llama").to(torch.bfloat16)
    ours = generate(model, cache := Cache(model.config), **WAYS["padded"])
    assert torch.equal(ours.sequences, generate(model, **WAYS["padded"]).sequences)
    assert cache.layers[0].cache.dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float16, 5e-3), ("int8", 0.05), ("float8", 0.3)]
)
def test_a_narrow_dtype_counts_from_the_first_token(rt, dtype, error):
    model = tiny("llama")
    with torch.no_grad():
        narrow, exact = (model(TOKENS, cache=x).logits for x in (Cache(model.config, dtype), None))
    assert error / 100 < (narrow - exact).norm() / exact.norm() < error


def test_a_sliding_layer_holds_little(rt):
    model = tiny("gemma2")
    generate(
        model, cache := Cache(model.config), input_ids=TOKENS[:1].repeat(1, 60), max_new_tokens=3
    )
    assert [layer.cache.nbytes // PAGE_BYTES for layer in cache.layers] == [1, 3]
    assert [tuple(keys.shape) for keys, *_ in cache] == [(1, 2, 3, 8), (1, 2, 602, 8)]


def test_copies_share_a_prompt(rt):
    model, prompt = tiny("llama"), TOKENS[:1].repeat(1, 60)
    model(prompt, cache=(cache := Cache(model.config)))
    for row in TOKENS[:2]:
        how = {"input_ids": torch.cat([prompt, row[None]], 1), "max_new_tokens": 4}
        assert_same(generate(model, other := copy.deepcopy(cache), **how), generate(model, **how))
    assert other.layers[0].cache.nbytes == 4 * PAGE_BYTES  # Two are shared.
    assert cache.get_seq_length() == 600


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_other_attention_gets_copies(rt, copies, implementation):
    model = tiny("mistral", implementation)
    how = WAYS["beams"] | {"max_new_tokens": 6}
    assert_same(generate(model, Cache(model.config), **how), generate(model, **how))
    assert copies


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("diffllama", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        (
            "deepseek_v3",
            {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6,
             "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "first_k_dense_replace": 2},
        ),
    ],
)  # fmt: skip
def test_models_that_use_their_cache_in_other_ways(rt, kind, changes):
    model = tiny(kind, **DECODER | changes)
    how = WAYS["beams"] | {"max_new_tokens": 6}
    assert_same(generate(model, Cache(model.config), **how), generate(model, **how))


def test_an_encoder_and_decoder(rt):
    model, how = tiny("t5"), {"input_ids": TOKENS, "max_new_tokens": 6, "num_beams": 2}
    cache = transformers.EncoderDecoderCache(Cache(model.config), Cache(model.config))
    assert_same(generate(model, cache, **how), generate(model, **how))


def test_a_compiled_model(rt):
    model = tiny("llama", num_hidden_layers=1)
    compiled, cache = torch.compile(model, backend="eager"), Cache(model.config)
    with torch.no_grad():
        model(TOKENS[:, :9], cache=cache)
        assert_close(compiled(TOKENS[:, 9:], cache=cache).logits, model(TOKENS).logits[:, 9:])


@pytest.mark.parametrize("implementation", ["startile", "sdpa"])
def test_a_backward_pass_through_the_cache_raises(rt, implementation):
    model = tiny("llama", implementation)
    model(TOKENS[:, :9], cache=(cache := Cache(model.config)))
    logits = model(TOKENS[:, 9:], cache=cache).logits
    assert_close(logits, model(TOKENS).logits[:, 9:], atol=1e-4, rtol=1e-4)
    with pytest.raises(startile.UnsupportedError, match="no backward pass"):
        logits.sum().backward()


def test_mistakes(rt):
    cache, rows = Cache(tiny("llama").config), torch.ones(1, 2, 3, 8)
    keys, _ = [cache.update(rows, rows, 0) for _ in range(2)][1]
    cache.crop(-1)
    with pytest.raises(startile.StateError, match="before the cache was cropped"):
        keys.sum()
    with pytest.raises(startile.UnsupportedError, match="only through its methods"):
        cache.layers[0].values = rows
    with pytest.raises(startile.ArgumentTypeError, match="is not one of"):
        Cache(tiny("llama").config, "int4")
    with pytest.raises(startile.UnsupportedError, match="'hybrid'"):
        Cache(transformers.AutoConfig.for_model("falcon_h1"))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching(rt, kind):
    prompts, model = [TOKENS[0].tolist() * 3, [5], *TOKENS[1:, :7].tolist()], tiny(kind)
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=9, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=32, max_batch_tokens=16
        ),
        progress_bar=False,
    )
    assert {"layer 0", "layer 1"} <= rt.trace.summary(by="label").keys()
    assert model.config._attn_implementation == "startile"
    eager = tiny(kind, "eager")
    for prompt, result in zip(prompts, results.values(), strict=True):
        alone = generate(eager, input_ids=torch.tensor([prompt]), max_new_tokens=9).sequences
        assert result.generated_tokens == alone[0, len(prompt) :].tolist()


def test_autocast_gives_the_same_tokens(rt):
    model = tiny("llama")
    with torch.autocast("cpu", torch.bfloat16):
        ours, stock = (
            model.generate(TOKENS, cache=x, max_new_tokens=8) for x in (Cache(model.config), None)
        )
    assert torch.equal(ours, stock)


@torch.no_grad()
def test_many_caches_can_live_at_once(rt):
    config, x = tiny("llama", num_hidden_layers=32).config, torch.zeros(1, 2, 1, 8)
    caches = [Cache(config) for _ in range(70)]
    for cache in caches:
        for layer in range(32):
            cache.update(x, x, layer)
    assert {cache.get_seq_length(31) for cache in caches} == {1}


def test_lost_gradients_stay_with_their_sequence(rt):
    cache, x = startile.KVCache(1, 4), torch.ones(1, 1, 1, 4)
    cache.append([a := cache.new()], x.clone().requires_grad_(), x)
    cache.append([b := cache.new()], x, x)
    assert [cache.attention(x, [one]).requires_grad for one in (cache.fork(a), b)] == [True, False]
