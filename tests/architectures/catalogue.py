"""The architectures of the installed Transformers: one for each `model_type`."""

import importlib

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

KINDS = sorted(CONFIG_MAPPING_NAMES)

# The heads that run the most of a model come first.
_HEADS = (
    "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MULTIMODAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_TEXT_RECOGNITION_", "",
)  # fmt: skip


def model_class(kind):
    """`None` for a config that only describes a part of another architecture."""
    config = CONFIG_MAPPING[kind]
    for head in _HEADS:
        name = getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").get(kind)
        model = getattr(transformers, name, None) if isinstance(name, str) else None
        # MusicGen's causal model takes only the decoder's config.
        if model and getattr(model, "config_class", None) not in config.sub_configs.values():
            return model
    try:
        module = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    except ModuleNotFoundError:
        return None
    models = [
        model
        for model in vars(module).values()
        if isinstance(model, type)
        and issubclass(model, transformers.PreTrainedModel)
        and model.config_class is config
        and "PreTrained" not in model.__name__
    ]
    return max(
        models, key=lambda model: (model.can_generate(), model.__name__ in module.__all__),
        default=None,
    )  # fmt: skip
