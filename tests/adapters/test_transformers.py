"""Models on `attn_implementation="startile"` against the same models on "eager"."""

import functools
import runpy
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import startile
from harness import ROOT
from startile.transformers import register
from tiny_models import DECODER, LEFT_PADDED, TINY, TOKENS, tiny

PROMPTS = ["The night ferry left the harbour an hour late, because", "A tile is", "Once"]
TWO_SEQUENCES = {"cu_seq_lens_q": torch.tensor([0, 1, 2]), "cu_seq_lens_k": torch.tensor([0, 2, 5])}
TWO_TOKENS = dict.fromkeys(TWO_SEQUENCES, torch.tensor([0, 1, 2]))


@pytest.fixture(scope="module", autouse=True)
def registered():
    register()


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name), tokenizer


def on_both(model, run):
    """What `run(model)` gives on Startile, and on eager attention. `model` may be a tiny kind."""
    for implementation in ("startile", "eager"):
        if not isinstance(model, str):
            model.set_attn_implementation(implementation)
        with startile.Runtime(cpu=2) as runtime:
            result = run(tiny(model, implementation) if isinstance(model, str) else model)
        assert bool(runtime.trace.tasks) == (implementation == "startile")
        yield result


def layer_call(q, k, v, mask=None, name="startile", **keywords):
    out, weights = transformers.AttentionInterface()[name](
        torch.nn.Identity(), q, k, v, mask, **keywords
    )
    assert weights is None
    return out.transpose(1, 2)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_distilgpt2_logits_on_a_padded_batch(distilgpt2, side):
    model, tokenizer = distilgpt2
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    logits = on_both(model, lambda model: model(**batch).logits[batch.attention_mask.bool()])
    assert_close(*logits, atol=5e-4, rtol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "padded"])
def test_distilgpt2_generates_the_same_tokens(distilgpt2, cache, prompts):
    model, tokenizer = distilgpt2
    options = dict(tokenizer(prompts, padding=True, return_tensors="pt"))
    options.update(max_new_tokens=12, do_sample=False, cache_implementation=cache)
    assert torch.equal(*on_both(model, lambda model: model.generate(**options)))


@torch.no_grad()
def test_bert_on_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(PROMPTS, padding=True, return_tensors="pt")
    # In float32, six layers amplify rounding by an amount that depends on the processor.
    model = AutoModel.from_pretrained(name).double()
    assert_close(*on_both(model, lambda model: model(**batch).to_tuple()), atol=1e-11, rtol=0)


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("mask", [None, LEFT_PADDED.flip(1)], ids=["full", "padded"])
def test_logits_and_gradients(kind, mask):
    def run(model):
        result = model(TOKENS, attention_mask=mask, labels=TOKENS)
        valid = result.logits if mask is None else result.logits[mask.bool()]
        valid.square().mean().backward()
        return valid, {name: p.grad for name, p in model.named_parameters()}

    assert_close(*on_both(kind, run), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["short", "padded"])
def test_generation_past_the_window(kind, cache, padded):
    tokens, mask = (TOKENS, LEFT_PADDED) if padded else (TOKENS[:, :2], torch.ones(3, 2).long())

    def run(model):
        result = model.generate(
            tokens, attention_mask=mask, max_new_tokens=6, cache_implementation=cache,
            do_sample=False, return_dict_in_generate=True, output_logits=True,
        )  # fmt: skip
        return result.sequences, result.logits

    assert_close(*on_both(kind, run), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_custom_additive_mask(kind):
    mask = torch.randn(3, 1, 10, 10, generator=torch.Generator().manual_seed(1))
    logits = on_both(kind, lambda model: model(TOKENS, attention_mask=mask, labels=TOKENS).logits)
    assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_do_not_see_each_other(kind, use_cache):
    model, sequences = tiny(kind), [TOKENS[0, :4], TOKENS[1]]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": sequence.tolist()} for sequence in sequences])
    apart = torch.cat([model(sequence[None]).logits for sequence in sequences], dim=1)
    assert_close(model(**batch, use_cache=use_cache).logits, apart, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_packing_bounds_must_count_the_cached_tokens(static):
    model, tokens = tiny("llama"), TOKENS[:1]

    def last_three(keys):
        cache = transformers.StaticCache(model.config, 16) if static else None
        cache = model(tokens[:, :7], cache=cache).past_key_values
        bounds = {"cu_seq_lens_q": torch.tensor([0, 3]), "cu_seq_lens_k": torch.tensor([0, keys])}
        return model(tokens[:, 7:], cache=cache, **bounds).logits

    assert_close(last_three(keys=10), model(tokens).logits[:, 7:], atol=1e-4, rtol=1e-4)
    with pytest.raises(startile.UnsupportedError, match=r"cu_seq_lens_k ends at 3, .* 10 tokens"):
        last_three(keys=3)


@pytest.mark.parametrize(
    ("queries", "keywords", "sees"),
    [
        (3, {}, ["10000", "11000", "11100"]),
        (1, {}, ["11111"]),
        (2, {"is_causal": False}, ["11111", "11111"]),
        (2, {"sliding_window": 1, "is_causal": False}, ["11111", "11111"]),  # As on "sdpa".
        (2, {"sliding_window": 1, "mask": torch.arange(5) > 2}, ["00011", "00011"]),
        (2, {"mask": torch.arange(5) > 0, **TWO_SEQUENCES}, ["01000", "00111"]),
        (2, {"mask": torch.zeros(5), **TWO_SEQUENCES}, ["11000", "00111"]),
        (2, {"mask": torch.arange(5) < 4, **TWO_TOKENS}, ["10110", "01110"]),
    ],
)
def test_which_keys_are_seen(queries, keywords, sees):
    values = torch.eye(5)[None, None]  # The output is then the weights.
    out = layer_call(torch.zeros(1, 1, queries, 5), values, values, **keywords)
    assert ["".join(str(int(weight > 0)) for weight in row) for row in out[0, 0]] == sees


@pytest.mark.parametrize("keyword", ["s_aux", "sinks"])
@pytest.mark.parametrize("shape", [(2,), (3, 2, 5, 1)], ids=["each head", "each query"])
def test_sinks_and_their_gradients(keyword, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size).double().requires_grad_() for size in [(3, 2, 5, 4)] * 3 + [shape]]
    q, k, v, sinks = inputs
    mask = torch.arange(5) < torch.arange(5)[:, None]  # The first query sees only its sink.
    scores = (q @ k.mT / 2).masked_fill(~mask, -torch.inf)
    column = (sinks[:, None, None] if sinks.ndim == 1 else sinks).expand(3, 2, 5, 1)
    expected = torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ v
    out = layer_call(q, k, v, mask, **{keyword: sinks})
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kept", [1, 4])
@torch.no_grad()
def test_layers_that_keep_only_the_last_queries(cache, kept):
    """Gemma 4 drops the others before the layers that share earlier layers' keys and values."""
    sizes = DECODER | {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8,
    }  # fmt: skip

    def run(model):
        past = transformers.StaticCache(model.config, 20) if cache == "static" else None
        return model(TOKENS, cache=past, logits_to_keep=kept).logits

    assert_close(*on_both(tiny("gemma4_text", **sizes), run), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "default"), [("llama", "sdpa"), ("gpt_oss", "eager")])
@torch.no_grad()
def test_padding_tokens_get_the_logits_of_the_default_implementation(kind, default):
    models = [tiny(kind, name) for name in ("startile", None)]
    assert models[1].config._attn_implementation == default
    logits = [model(TOKENS, attention_mask=LEFT_PADDED).logits for model in models]
    assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "tracer"),
    [("mistral", "layers"), ("llama", "static steps"), ("gpt_oss", "export"), ("gpt_oss", "vmap")],
)
@torch.no_grad()
def test_masks_reach_traced_code(kind, tracer):
    model = tiny(kind, experts_implementation="batched_mm", num_hidden_layers=1)
    padded = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED}
    compiled = functools.partial(torch.compile, fullgraph=True, backend="eager")

    def run():
        if tracer == "static steps":
            return model.generate(**padded, max_new_tokens=2, cache_implementation="static")
        return model(**padded, use_cache=False).logits

    expected = run()
    torch.compiler.reset()
    if tracer == "export":
        model = torch.export.export(model, (), padded | {"use_cache": False}).module()
    elif tracer == "vmap":
        row = torch.vmap(lambda x: model(x, attention_mask=LEFT_PADDED, use_cache=False).logits)
        assert_close(row(TOKENS[None])[0], expected, atol=1e-4, rtol=1e-4)
        return
    else:
        for part in model.model.layers if tracer == "layers" else [model]:
            part.forward = compiled(part.forward)
    assert_close(run(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("batch", "k_batch"), [(1, 4), (4, 1)])
def test_learned_queries_or_keys_serve_the_whole_batch(batch, k_batch):
    q, k = torch.randn(batch, 2, 3, 8), torch.randn(k_batch, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k)
    assert_close(layer_call(q, k, k, is_causal=False), expected)


def test_autocast():
    def run(model):
        with torch.autocast("cpu"):
            return model(TOKENS).logits

    assert_close(*on_both("llama", run), atol=0.3, rtol=0.05)


def test_training_with_dropout_and_checkpoints_repeats_under_a_seed():
    def gradients(checkpointed, seed):
        model = tiny("llama", attention_dropout=0.5).train()
        if checkpointed:
            model.activation_checkpointing_enable()
        torch.manual_seed(seed)
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    assert_close(gradients(True, seed=1), gradients(False, seed=1))
    assert not torch.allclose(gradients(False, seed=2), gradients(False, seed=1))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_options_and_labels_reach_the_tasks_of_both_passes(compiled):
    with startile.Runtime(cpu=2) as runtime, startile.Runtime(cpu=1):
        register("staged", fuse=False, runtime=runtime)
        model = tiny("llama", "staged")
        expected = model(TOKENS, attention_mask=LEFT_PADDED).logits
        runtime.trace.clear()
        if compiled:
            model = torch.compile(model, fullgraph=True, backend="aot_eager")
        logits = model(TOKENS, attention_mask=LEFT_PADDED).logits
        logits.sum().backward()
    assert_close(logits, expected)
    assert set(runtime.trace.summary(by="label")) == {"layer 0", "layer 1"}
    assert "softmax" in runtime.trace.summary(by="codelet")


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(startile.UnsupportedError, match=r"ends at 2, but .* of 30 tokens"):
        tiny("llama")(TOKENS, attention_mask=LEFT_PADDED, **TWO_SEQUENCES)
    with pytest.raises(startile.UnsupportedError, match=r"LlamaAttention passes .* 'head_mask'"):
        tiny("llama")(TOKENS, head_mask=torch.ones(4))
    with pytest.raises(startile.UnsupportedError, match="the keyword 'indices'"):
        tiny("llama")(TOKENS, indices=TOKENS)
    with pytest.raises(startile.UnsupportedError, match="cu_seq_lens_k ends at 5, but"):
        layer_call(*torch.ones(3, 1, 1, 2, 4), is_causal=False, **TWO_SEQUENCES)
    with pytest.raises(startile.ArgumentError, match="s_aux and sinks"):
        layer_call(*torch.ones(3, 1, 2, 3, 4), s_aux=torch.ones(2), sinks=torch.ones(2))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "falcon"])
def test_asking_for_the_weights_is_refused_until_the_model_is_back_on_eager(kind):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = tiny(kind, **sizes)
    for ask in (
        lambda: model(TOKENS, output_attentions=True),
        lambda: model.base_model(TOKENS, output_attentions=True),
        lambda: model.generate(TOKENS, max_new_tokens=1, output_attentions=True),
        lambda: tiny(kind, **sizes, output_attentions=True)(TOKENS),
    ):
        with pytest.raises(startile.UnsupportedError, match="output_attentions=True"):
            ask()
    model.set_attn_implementation("eager")
    assert model(TOKENS, output_attentions=True).attentions[1].shape == (3, 4, 10, 10)


def test_a_keyword_passes_if_it_is_none_or_ignored():
    register("lenient", ignore=["sample_ids"])
    logits = tiny("llama", "lenient")(TOKENS, sample_ids=[7, 8, 9], head_mask=None).logits
    assert torch.equal(logits, tiny("llama")(TOKENS).logits)


def test_an_encoder_whose_layers_do_not_say_that_they_are_not_causal():
    model = AutoModel.from_config(AutoConfig.for_model("splinter", **DECODER)).eval()
    assert_close(*on_both(model, lambda model: model(TOKENS)[0]), atol=1e-4, rtol=1e-4)
    x = torch.randn(1, 2, 3, 8)
    layer = model.encoder.layer[0].attention.self
    out, _ = transformers.AttentionInterface()["startile"](layer, x, x, x, None)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x))


@pytest.mark.filterwarnings("ignore:PegasusXModel computes some attention itself")
def test_a_decoder_whose_layers_do_not_say_that_they_are_causal():
    config = transformers.PegasusXConfig(
        vocab_size=64, d_model=32, encoder_layers=1, decoder_layers=1, block_size=4, init_std=0.3
    )
    model = transformers.PegasusXModel(config).eval()
    states = on_both(model, lambda model: model(TOKENS, decoder_input_ids=TOKENS).last_hidden_state)
    assert_close(*states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": 3}, "name must be text"),
        ({"name": "sdpa"}, "a meaning of its own"),
        ({"name": "startile_flash"}, "a meaning of its own"),
        ({"ignore": "labels"}, "ignore must be a list"),
        ({"causal": True}, "no option 'causal'"),
        ({"tile": (0, 4)}, "tile"),
        ({"on": "abacus"}, "abacus"),
        ({"runtime": 2}, "runtime must be a Runtime"),
    ],
)
def test_bad_registrations(arguments, message):
    with pytest.raises(startile.StartileError, match=message):
        register(**{"name": "bad"} | arguments)
    assert "bad" not in transformers.AttentionInterface()


def test_the_example_generates_and_says_where_its_tasks_ran(monkeypatch, capsys, tmp_path):
    path = tmp_path / "trace.json"
    monkeypatch.setattr(sys, "argv", ["generate.py", "A tile", "--tokens=3", f"--trace={path}"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    text, *tables = capsys.readouterr().out.rsplit("\n\n", 3)
    assert text.startswith("A tile")
    assert len(text) > len("A tile")
    assert [table.split()[0] for table in tables] == ["label", "codelet", "worker"]
    assert all(f"layer {i}" in tables[0] for i in range(6))
    assert startile.Trace.load(path).summary().tasks >= 6 * 3
