"""Inputs for any model, found from the names of its arguments and by trying the usual shapes."""

import inspect
import itertools
import re

import torch

from architectures.special_cases import INPUTS

BATCH, LENGTH = 2, 9


class NoInputs(Exception):
    pass


def find(model):
    """Inputs by modality that `model` has run on, and the error of each modality that failed."""
    names = set(inspect.signature(model.forward).parameters)
    config = model.config
    has_text = "input_ids" in names
    media = {"image": _images(config, names), "audio": _sounds(config, names)}
    media["features"] = _features(config, names)
    if config.model_type in INPUTS:
        media = {modality: [x] for modality, x in INPUTS[config.model_type].items()}
    found, errors = {}, []
    for modality, candidates in media.items():
        for inputs in candidates:
            try:
                found[modality] = _with_text(model, names, inputs, modality)
                break
            except Exception as error:
                errors.append((modality, error))
    if has_text:
        try:
            found["text"] = _with_text(model, names, {}, None)
        except Exception as error:
            errors.append(("text", error))
    missing = {}
    for modality, error in errors:
        if modality not in found:
            missing.setdefault(modality, error)
    if not found:
        raise next(iter(missing.values()), NoInputs(f"forward takes {', '.join(sorted(names))}"))
    if found.keys() - {"text"}:
        missing.pop("text", None)
    return found, missing


def _with_text(model, names, media, modality):
    """A language model wants a placeholder token for each feature, and says how many if wrong."""
    counts, tried = [1], set()
    while True:
        count = counts.pop(0)
        tried.add(count)
        inputs = _text(model.config, names, modality, count) | media
        inputs = {name: x for name, x in inputs.items() if x is not None or name != "input_ids"}
        try:
            model(**inputs)
            return inputs
        except (ValueError, RuntimeError, IndexError) as error:
            if count == 1 and _placeholder(model.config, modality) is not None:
                numbers = [*map(int, re.findall(r"\d+", str(error))[::-1])]
                width = field(model.config, "hidden_size", part="text", default=1)
                numbers = [n // width for n in numbers if n % width == 0] + numbers
                counts = [n // BATCH for n in numbers if n % BATCH == 0 and BATCH < n < 600]
            counts = [n for n in counts if n not in tried]
            if not counts:
                raise


def _placeholder(config, modality):
    return field(config, f"{modality}_token_id", f"{modality}_token_index", default=None)


def _text(config, names, modality, count):
    inputs = {}
    limit = min(field(config, "vocab_size", default=100), 100)
    if "input_ids" in names:
        ids = torch.randint(min(20, limit // 2), limit, (BATCH, LENGTH))
        types = torch.zeros_like(ids)
        if (token := _placeholder(config, modality)) is not None:
            ids = torch.cat([ids[:, :4], torch.full((BATCH, count), token), ids[:, 4:]], dim=1)
            types = (ids == token).long() * (modality == "image")
        inputs["input_ids"] = ids
        if "mm_token_type_ids" in names:
            inputs["mm_token_type_ids"] = types
        elif "token_type_ids" in names and "pixel_values" in names and modality:
            inputs["token_type_ids"] = types
        if "attention_mask" in names:
            inputs["attention_mask"] = torch.ones_like(ids)
        if "bbox" in names:
            inputs["bbox"] = torch.randint(100, (*ids.shape, 4)).sort().values
    if "encoder_hidden_states" in names and "decoder" in config.model_type:
        width = field(config, "hidden_size", default=64)
        inputs["encoder_hidden_states"] = torch.randn(BATCH, 5, width)
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(min(20, limit // 2), limit, (BATCH, LENGTH - 2))
    return inputs


def field(config, *names, default, part=None):
    """The first of these fields in the config, or else in its parts. Parts whose key matches the
    pattern `part` come before the config itself."""
    parts = {key: sub for key in config.sub_configs if (sub := getattr(config, key, None))}
    preferred = [sub for key, sub in parts.items() if part and re.search(part, key)]
    values = itertools.chain(
        (field(sub, *names, default=None, part=part) for sub in preferred),
        (vars(config).get(config.attribute_map.get(name, name)) for name in names),
        (field(sub, *names, default=None, part=part) for sub in parts.values()),
    )
    return next((value for value in values if value is not None), default)


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _images(config, names):
    def vision(*fields, default):
        return field(config, *fields, default=default, part="vis|image|backbone")

    usual = ("pixel_values", "pixel_values_images", "pixel_values_videos", "hidden_states")
    name = next((n for n in usual if n in names), None)
    grid = next((n for n in ("image_grid_thw", "grid_thw") if n in names), None)
    if name is None or (name == "hidden_states" and grid is None):
        return
    channels = vision("num_channels", "in_channels", default=3)
    patch = _pair(vision("patch_size", default=16))[0]
    size = _pair(vision("image_size", default=4 * patch if patch > 4 else 64))
    pixels = channels * patch * patch

    if grid:  # Patches of all the images, end to end.
        frames = vision("temporal_patch_size", "patch_temporal", default=1)
        grids = {grid: torch.tensor([[1, 4, 4]] * BATCH)}
        for shape in ((pixels * frames,), (pixels,), (channels, patch, patch)):
            yield {name: torch.randn(BATCH * 16, *shape), **grids}
        yield {name: torch.randn(1, BATCH * 16, channels, patch, patch), **grids}
    if "spatial_shapes" in names:
        mask = "pixel_attention_mask" if "pixel_attention_mask" in names else "attention_mask"
        yield {
            name: torch.randn(BATCH, 18, pixels),
            "spatial_shapes": torch.tensor([[4, 4]] * BATCH),
            mask: (torch.arange(18) < 16).long().expand(BATCH, -1),
        }
    for positions in names & {"image_position_ids", "pixel_position_ids"}:
        xy = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
        merged = vision("pooling_kernel_size", default=1) ** 2
        for width in (pixels, pixels * merged):
            yield {name: torch.rand(BATCH, 36, width), positions: xy}

    frames = vision("num_frames", "frames_per_clip", default=2)
    for leading in ((), (1,), (frames,), (3,)):
        images = {name: torch.randn(BATCH, *leading, channels, *size)}
        if "image_sizes" in names:
            yield images | {"image_sizes": torch.tensor([size] * BATCH)}
        yield images


def _sounds(config, names):
    def audio(*fields, default):
        return field(config, *fields, default=default, part="audio|encoder|speech")

    masks = names & {"input_features_mask", "feature_attention_mask", "padding_mask"}
    if "attention_mask" in names and "input_ids" not in names:
        masks = {"attention_mask"}

    def with_masks(name, shape, length):
        ones = torch.ones(BATCH, length, dtype=torch.long)
        yield {name: torch.randn(BATCH, *shape)} | dict.fromkeys(masks, ones)
        if masks:
            yield {name: torch.randn(BATCH, *shape)} | dict.fromkeys(masks, ones.bool())
            yield {name: torch.randn(BATCH, *shape)}

    bins = audio(
        "feature_projection_input_dim", "num_mel_bins", "input_feat_size", "input_feat_per_channel",
        "input_dim", "feature_size", "mel_dim", "input_size", default=80,
    )  # fmt: skip
    if "input_features" in names:
        for frames in (64, 2 * audio("max_source_positions", default=50)):
            if frames <= 3000:
                yield from with_masks("input_features", (bins, frames), frames)
                for stacked in (1, 2, 4):
                    yield from with_masks("input_features", (frames, stacked * bins), frames)
    if "input_values" in names:
        for shape in ((7680,), (1, 7680), (audio("max_length", default=64), bins)):
            yield from with_masks("input_values", shape, max(shape))


def _features(config, names):
    """For a part of a model, which takes the states of the part before it."""
    if names & {"input_ids", "pixel_values", "input_features", "input_values", "grid_thw"}:
        return
    width = field(config, "hidden_size", "d_model", default=64)
    if "latents" in names:
        for shape in ((width, LENGTH), (LENGTH, width), (32, LENGTH), (LENGTH, 32)):
            yield {"latents": torch.randn(BATCH, *shape)}
    for name in sorted(names & {"inputs_embeds", "hidden_states", "query_embeds"}):
        inputs = {name: torch.randn(BATCH, LENGTH, width)}
        if "encoder_hidden_states" in names:
            other = field(config, "encoder_hidden_size", default=width)
            inputs["encoder_hidden_states"] = torch.randn(BATCH, 5, other)
        if "attention_mask" in names:
            yield inputs | {"attention_mask": torch.ones(BATCH, LENGTH, dtype=torch.long)}
        yield inputs
    if "past_values" in names:
        length = field(config, "context_length", default=32)
        channels = field(config, "num_input_channels", default=1)
        yield {"past_values": torch.randn(BATCH, length, channels)}
        frequency = {"freq": torch.zeros(BATCH, 1).long()} if "freq" in names else {}
        yield {"past_values": torch.randn(BATCH, length), **frequency}
        length += max(field(config, "lags_sequence", default=[0]))
        features = field(config, "num_time_features", default=0)
        ahead = field(config, "prediction_length", default=4)
        yield {
            "past_values": torch.randn(BATCH, length),
            "past_time_features": torch.randn(BATCH, length, features),
            "past_observed_mask": torch.ones(BATCH, length),
            "future_values": torch.randn(BATCH, ahead),
            "future_time_features": torch.randn(BATCH, ahead, features),
        }
