"""Whether one architecture runs on Startile and matches eager attention, or is refused."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Mapping
from unittest import mock

import torch
import transformers

import startile
from architectures import inputs, shrinking
from architectures.catalogue import model_class

MOST_PARAMETERS = 40e6
TOLERANCE = 5e-4
"""Of a tensor's largest element."""
_LOOK_UP = re.compile(r"ALL_ATTENTION_FUNCTIONS[.\[]")


@dataclasses.dataclass
class Verdict:
    outcome: str
    """One of "matched", "refused", "not run" (even on eager attention), "no model" and "FAULT".
    If "sdpa" differs from eager, a case may have "matched sdpa" or "matched where sdpa does"."""
    reason: str = ""
    cases: dict = dataclasses.field(default_factory=dict)
    """A verdict for each case, by name."""
    gaps: list = dataclasses.field(default_factory=list)
    """The inputs that were not found, and the attention layers that no case ran."""


def examine(kind):
    with _quiet_and_offline(), torch.no_grad(), startile.Runtime(cpu=1, home=False) as runtime:
        startile.transformers.register()
        try:
            architecture = model_class(kind)
        except ImportError as error:
            return Verdict("not run", _brief(error))
        if architecture is None:
            return Verdict("no model", "it configures a part of another architecture")
        errors, best = [], None
        for attempt, config in enumerate(shrinking.configs(kind)):
            try:
                if verdict := _refusal(architecture, config):
                    return verdict
                eager = _build(architecture, config, "eager")
                found, missing = inputs.find(eager)
            except Exception as error:
                errors.append(error)
                continue
            if best is None or len(missing) < len(best[-1]):
                best = config, eager, found, missing
            if not missing or attempt > 0:  # Wider models are too slow to try just to close a gap.
                break
        if best is None:
            return Verdict("not run", _brief(errors[0]))
        config, eager, found, missing = best
        build = functools.cache(functools.partial(_build, architecture, config))
        verdict = _compare(eager, build, found, runtime, _layers_at_full_depth(architecture, kind))
        if verdict.outcome == "matched":
            verdict.gaps += [f"no {name} input ran: {_brief(e)}" for name, e in missing.items()]
        return verdict


@contextlib.contextmanager
def _quiet_and_offline():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _brief(error):
    frames = inspect.getinnerframes(error.__traceback__, 0)
    where = [f for f in frames if "/transformers/" in f.filename][-1:]
    at = "".join(f" ({f.filename.rpartition('/')[2]}:{f.lineno})" for f in where)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}{at}"


def _refusal(architecture, config):
    """A verdict, if asking for Startile is all that keeps the model from being built."""
    with torch.device("meta"):
        model = architecture._from_config(copy.deepcopy(config()), attn_implementation="eager")
        try:
            architecture._from_config(copy.deepcopy(config()), attn_implementation="startile")
        except startile.UnsupportedError as error:
            layers = _attention_layers(model).values()
            is_passed_on = any(x.config._attn_implementation == "eager" for x in layers)
            if is_passed_on and "language model" not in str(error):
                return Verdict("FAULT", f"refused without need: {error}")
            source = inspect.getsource(inspect.getmodule(architecture))
            if "has no layer" in str(error) and model.can_generate() and _LOOK_UP.search(source):
                raise LookupError("the shrunken model has lost its attention layers") from None
            return Verdict("refused", str(error))
        except Exception as error:
            return Verdict("FAULT", _brief(error))
    if (count := model.num_parameters()) > MOST_PARAMETERS:
        raise MemoryError(f"the shrunken model has {count / 1e6:.0f} million parameters")
    return None


def _build(architecture, config, implementation):
    """The same weights each time. They are large enough to make attention far from uniform, and
    no gate that starts at zero stays shut."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # It makes NaN of weights that nothing initialises.
    try:
        model = architecture._from_config(
            copy.deepcopy(config()), attn_implementation=implementation, dtype=torch.float32
        )
    finally:
        torch.use_deterministic_algorithms(False)
    for weight in filter(torch.is_floating_point, model.parameters()):
        weight.nan_to_num_(0.0)
        inputs_per_output = max(1, weight.shape[1:].numel())
        if weight.ndim == 2:
            weight.normal_(std=inputs_per_output**-0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1 * inputs_per_output**-0.5)
    return model.eval()


def _layers_at_full_depth(architecture, kind):
    """These show whether shrinking has dropped a kind of attention layer."""
    with contextlib.suppress(Exception), torch.device("meta"):
        _, deep, *_ = shrinking.configs(kind)
        return _attention_layers(architecture._from_config(deep())).values()
    return ()


def _attention_layers(model):
    return {name: layer for name, layer in model.named_modules() if _dispatches(type(layer))}


@functools.cache
def _dispatches(layer):
    """Read from the source, so as not to rely on the way that Startile tells."""
    return bool(_LOOK_UP.search(inspect.getsource(layer.forward)))


def _cases(model, found):
    """Each case's name, and a function that runs it on a model."""
    takes = inspect.signature(model.forward).parameters

    def forward(given, **options):
        return lambda model: model(**given, **options)

    def generate(given, **options):
        prompt = {name: x for name, x in given.items() if not name.startswith("decoder_")}
        if model.config.is_encoder_decoder:
            options["decoder_start_token_id"] = 2
        if hasattr(model.generation_config, "max_denoising_steps"):  # Each step amplifies rounding.
            options["max_denoising_steps"] = 2
        return lambda model: model.generate(
            **prompt, **options, max_new_tokens=3, do_sample=False, num_beams=1,
            return_dict_in_generate=True, output_logits=True,
        )  # fmt: skip

    for modality, plain in found.items():
        yield f"{modality}, plain", forward(plain)
        yield f"{modality}, output_attentions", forward(plain, output_attentions=True)
        left = _padded(plain, takes, slice(None, 3))
        if left is not None:
            yield f"{modality}, left padding", forward(left)
            yield f"{modality}, right padding", forward(_padded(plain, takes, slice(-3, None)))
        if "logits_to_keep" in takes:
            yield f"{modality}, logits_to_keep", forward(plain, logits_to_keep=3)
        if "input_ids" in plain and "kwargs" in takes and model.can_generate():
            bounds = torch.arange(inputs.BATCH + 1, dtype=torch.int32) * plain["input_ids"].shape[1]
            packed = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            yield f"{modality}, each row as a packed sequence", forward(plain, **packed)
        if model.can_generate():
            for cache in ("dynamic", "static"):
                options = {"cache_implementation": "static"} if cache == "static" else {}
                yield f"{modality}, {cache} cache", generate(plain, **options)
                if left is not None:
                    yield f"{modality}, {cache} cache and padding", generate(left, **options)
            if modality == "text" and not model.config.is_encoder_decoder:
                yield "text, prefill in chunks", generate(plain, prefill_chunk_size=4)


def _padded(plain, takes, span):
    """The inputs with part of the last sequence masked, or `None` if the model takes no mask."""
    masks = {"attention_mask": plain.get("attention_mask")}
    if "decoder_input_ids" in plain and "decoder_attention_mask" in takes:
        masks["decoder_attention_mask"] = torch.ones_like(plain["decoder_input_ids"])
    if "pixel_mask" in takes and "pixel_values" in plain:
        masks["pixel_mask"] = torch.ones_like(plain["pixel_values"][:, 0]).long()
    masks = {name: mask.clone() for name, mask in masks.items() if mask is not None}
    for mask in masks.values():
        scale = 1 if "input_ids" in plain and mask.ndim == 2 else max(1, mask.shape[-1] // 8)
        mask[-1, ..., slice(*(end and end * scale for end in (span.start, span.stop)))] = 0
    return plain | masks if masks else None


def _observe(run, model):
    """Every tensor in the result, and what each attention layer gave on the way."""
    seen = []

    def record(name, layer, args, output):
        seen.extend((name, x.clone()) for _, x in _tensors(output)[:1])

    hooks = [
        layer.register_forward_hook(functools.partial(record, name))
        for name, layer in _attention_layers(model).items()
    ]
    torch.manual_seed(0)
    vars(model).pop("_cache", None)  # `generate` keeps a static cache for its next call.
    try:
        result = run(model)
    finally:
        for hook in hooks:
            hook.remove()
    # BridgeTower returns attention weights unasked, and only eager has any.
    return seen + [pair for pair in _tensors(result, "result") if "attentions" not in pair[0]]


def _tensors(value, path=""):
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    if isinstance(value, Mapping):
        items = value.items()
    else:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
    return [pair for key, item in items for pair in _tensors(item, f"{path}.{key}")]


def _far_rows(x, y):
    """Whether each row of `x` differs from that of `y`. NaNs always do."""
    x, y = torch.atleast_1d(x.double(), y.double())
    largest = y.where(y.abs() < 1e30, 0).abs().max() if y.numel() else 0
    return ~torch.isclose(x, y, rtol=1e-6, atol=TOLERANCE * largest + 1e-7).all(-1)


def _difference(got, expected, other=None):
    """The first tensor that differs, in words. Rows in which `other` differs too do not count."""
    if len(got) != len(expected):
        return f"{len(got)} tensors, not {len(expected)}"
    for (name, x), (_, y), (_, z) in zip(got, expected, other or expected, strict=True):
        if not x.shape == y.shape == z.shape:
            return f"{name} is {tuple(x.shape)}, not {tuple(y.shape)}"
        is_far = _far_rows(x, y) & ~_far_rows(z, y) if other else _far_rows(x, y)
        if is_far.any():
            return f"{name} is off by {(x.double() - y.double()).abs().max():.2g}"
    return None


def _compare(eager, build, found, runtime, other_layers):
    cases, layers = {}, _attention_layers(eager)
    unreached = {type(layer).__name__ for layer in (*layers.values(), *other_layers)}
    for name, run in _cases(eager, found):
        try:
            expected = _observe(run, eager)
        except Exception as error:
            cases[name] = Verdict("not run", _brief(error))
            continue
        runtime.trace.clear()
        try:
            got = _observe(run, build("startile"))
        except startile.UnsupportedError as error:
            cases[name] = Verdict("refused", str(error))
            continue
        except Exception as error:
            cases[name] = Verdict("FAULT", _brief(error))
            continue
        unreached -= {type(layers[layer]).__name__ for layer, _ in got if layer in layers}
        if not runtime.trace.tasks:
            cases[name] = Verdict("FAULT", "no task ran")
        elif name.endswith("output_attentions"):
            cases[name] = Verdict("FAULT", "it was not refused")
        else:
            cases[name] = _judge(got, expected, run, build)

    decisive = {
        name: case
        for name, case in cases.items()
        if case.outcome == "FAULT" or not name.endswith("output_attentions")
    }
    outcome = next(
        outcome
        for outcome in ("FAULT", "matched", "refused", "not run")
        if any(case.outcome.startswith(outcome) for case in decisive.values())
    )
    if outcome == "matched":
        return Verdict(outcome, "", cases, [f"{layer} never ran" for layer in sorted(unreached)])
    name, case = next((name, case) for name, case in decisive.items() if case.outcome == outcome)
    return Verdict(outcome, f"{name}: {case.reason}", cases)


def _has_nan(tensors):
    return any(x.isnan().any() for _, x in tensors)


def _judge(got, eager, run, build):
    """Where "sdpa" differs from eager, as at a padding token that sees no key, either is right."""
    difference = _difference(got, eager)
    if difference is None:
        return Verdict("matched")
    with contextlib.suppress(ValueError):  # "sdpa" refuses some options, such as `softcap`.
        sdpa = _observe(run, build(None))  # The default, in each part that supports it.
        if _has_nan(eager) and _has_nan(sdpa):
            return Verdict("not run", "eager and the default both give NaN")
        if _difference(got, sdpa) is None:
            return Verdict("matched sdpa")
        if not _has_nan(got) and not _difference(got, eager, sdpa):
            return Verdict("matched where sdpa does")
    return Verdict("FAULT", difference)
