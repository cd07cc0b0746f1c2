"""Refuses a Transformers model whose attention would not run on Startile, when it is set up.

Transformers lets any model take any registered implementation, even one whose layers never look it
up, and offers no hook to object. So three methods of `PreTrainedModel` are wrapped. They do nothing
more for a model that has not asked for Startile.
"""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from startile.runtime import StartileWarning, UnsupportedError
from startile.transformers._layers import calls_interface, computes_attention

NO_WEIGHTS = (
    "output_attentions=True asks for weights that Startile never holds all at once: "
    "use attn_implementation='eager' to see them"
)

_names: set[str] = set()
"""The values of `attn_implementation` that mean Startile."""


def check_models_that_ask_for(name: str) -> None:
    """From now on, check every model that is built with or switched to this implementation."""
    if not _names:
        for wrapper in (_get_correct_attn_implementation, _post_init, _set_attn_implementation):
            wrap_method(PreTrainedModel, wrapper)
    _names.add(name)


def is_startile(implementation: Any) -> bool:
    """Whether this value of `attn_implementation` has been registered."""
    return implementation in _names


def wrap_method(owner: type, wrapper: Callable[..., Any]) -> None:
    """Replace the method that `wrapper` is named after. The wrapper takes the original first."""
    original = getattr(owner, method := wrapper.__name__.removeprefix("_"))

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, method, wrapped)


def _get_correct_attn_implementation(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Prepare a model that asks for Startile to be checked. This runs before it builds its
    layers."""
    name = original(model, *args, **kwargs)
    if name in _names:
        for table in _tables_of_layers(type(model)):
            # In place of a KeyError, it is then judged as a model that computes attention itself.
            table.setdefault(name, table["eager"])
        model.register_forward_pre_hook(_check_on_first_call)  # In case it never calls `post_init`.
    return name


def _tables_of_layers(architecture: type) -> list[dict[str, type]]:
    """The tables, keyed by implementation, from which older models pick their layers' class."""
    modules = {sys.modules.get(base.__module__) for base in architecture.__mro__}
    return [
        table
        for module in modules
        for table in [*getattr(module, "__dict__", {}).values()]
        if type(table) is dict
        and isinstance(layer := table.get("eager"), type)
        and issubclass(layer, Module)
    ]


def _post_init(original: Any, model: Any) -> None:
    """Check a model that asks for Startile. This runs when it has built its layers."""
    if _is_asked(model) and not _is_being_built_into_another(model):
        _check_and_hook(model, is_asked_of_all=False)
    original(model)


def _set_attn_implementation(
    original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    """Check a model that is switched to Startile. If it is refused, switch it back."""
    if not _asks_for_startile(attn_implementation):
        original(model, attn_implementation, *args, **kwargs)
        return
    configs = [config for _, config in _with_configs(model)] + [*_sub_configs(model.config)]
    before = [(config, config._attn_implementation) for config in configs]
    try:
        original(model, attn_implementation, *args, **kwargs)
        _check_and_hook(model, is_asked_of_all=isinstance(attn_implementation, str))
    except UnsupportedError:
        for config, implementation in before:
            config._attn_implementation_internal = implementation
        raise


def _is_asked(model: Any) -> bool:
    return any(config._attn_implementation in _names for _, config in _with_configs(model))


def _asks_for_startile(request: Any) -> bool:
    if isinstance(request, Mapping):
        return any(map(_asks_for_startile, request.values()))
    return request in _names


def _is_being_built_into_another(model: Any) -> bool:
    """Whether another model's `__init__` is building this one. Such a part, a convolutional
    backbone for example, is checked with the model that contains it."""
    builders = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(other, PreTrainedModel) and other is not model for other in builders)


def _check_on_first_call(model: Any, args: Any) -> None:
    if _is_asked(model):
        _check_and_hook(model, is_asked_of_all=False)


def _check_and_hook(model: Any, *, is_asked_of_all: bool) -> None:
    """Check a model, and replace the hooks that would check it again with `_refuse_weights`."""
    _check(model, is_asked_of_all)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            hooks = part._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if hook is _check_on_first_call]:
                del hooks[key]
            has_attention = any(calls_interface(layer.__class__) for layer in part.modules())
            if has_attention and _refuse_weights not in hooks.values():
                part.register_forward_pre_hook(_refuse_weights, with_kwargs=True)


def _check(model: Any, is_asked_of_all: bool) -> None:
    """Raise unless attention reaches Startile, and does so in the language model if there is one.

    `is_asked_of_all` counts the parts too that Transformers has declined to switch.
    """
    _survey_sdpa_support.cache_clear()  # This model's class may be new.
    reached: set[type] = set()  # The config classes of the layers that call Startile,
    unswitched: set[type] = set()  # and of those that call another implementation.
    own: set[tuple[str, type]] = set()
    for layer, config in _with_configs(model):
        is_switched = config._attn_implementation in _names
        if calls_interface(layer.__class__):
            (reached if is_switched else unswitched).add(type(config))
        elif (is_switched or is_asked_of_all) and computes_attention(layer.__class__):
            own.add((type(layer).__name__, type(config)))

    name, layers = type(model).__name__, ", ".join(sorted({layer for layer, _ in own}))
    if not reached:
        if own:
            reason = f"computes attention itself, in {layers}"
        elif unswitched:
            reason = "did not pass attn_implementation on to its attention layers"
        else:
            reason = "has no layer that calls Transformers' AttentionInterface"
        raise UnsupportedError(
            f"{name} {reason}, and would never call Startile: leave attn_implementation out"
        )
    text = model.config.get_text_config(decoder=True)
    if hasattr(text, "vocab_size") and type(text) in {config for _, config in own} - reached:
        raise UnsupportedError(
            f"{name}'s language model computes attention itself, in {layers}, and would never call "
            "Startile: leave attn_implementation out, or give it a dict that names the other "
            f"parts, of {', '.join(model.config.sub_configs)}"
        )
    if own:
        warnings.warn(
            f"{name} computes some attention itself, in {layers}. That stays on PyTorch, and its "
            "other attention layers run on Startile",
            StartileWarning,
            stacklevel=5,
        )


def _refuse_weights(model: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """A forward hook that refuses `output_attentions`. Some models keep that keyword from their
    layers, and would silently return no weights."""
    is_asked = kwargs.get("output_attentions")
    if is_asked is None:
        is_asked = model.config.output_attentions
    if is_asked and model.config._attn_implementation in _names:
        raise UnsupportedError(NO_WEIGHTS)


def _with_configs(module: Any, config: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each module in the tree, with its own config, or else that of its nearest parent."""
    if isinstance(own := vars(module).get("config"), PreTrainedConfig):
        config = own
    yield module, config
    for child in module.children():
        yield from _with_configs(child, config)


def _sub_configs(config: Any) -> Iterator[Any]:
    for key in config.sub_configs:
        if (sub_config := getattr(config, key, None)) is not None:
            yield sub_config
            yield from _sub_configs(sub_config)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def supports_sdpa(config_class: type) -> bool | None:
    """Whether the models that take this config support "sdpa". `None` if they differ, or there are
    none. Such a model gets eager's mask, which every model can read."""
    return _survey_sdpa_support(config_class)  # The compiler would look through a cache.


@functools.cache
def _survey_sdpa_support(config_class: type) -> bool | None:
    answers = {
        bool(model._supports_sdpa) and not _tables_of_layers(model)  # Those get eager's layers.
        for model in _subclasses(PreTrainedModel)
        if model.config_class in config_class.__mro__ and model.config_class is not PreTrainedConfig
    }
    return answers.pop() if len(answers) == 1 else None


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
