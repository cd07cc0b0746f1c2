"""Small configs, made from the default ones by the names of their fields."""

import copy
import functools
import re

from transformers import PreTrainedConfig, ResNetConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from architectures.special_cases import FIELDS, PARTS

WIDTH, VOCABULARY, WINDOW = 64, 320, 5

_DEPTH = re.compile(
    r"(.*_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth|layers"
)
_ALWAYS = {
    r".*(vocab_size|vocab_size_per_layer_input|vocab_size_base)": VOCABULARY,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|feedforward_dim)|d_ff|mlp_dim|dff": WIDTH,
    r"dim_feedforward|moe_hidden_size|share_expert_dim|.*linear_units": WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts": 1,
    r"prediction_length": 4,
    r"sliding_window(_size)?|attention_chunk_size|index_topk": WINDOW,
    r"mm_tokens_per_image|num_query_tokens": 4,
    r"max_source_positions": 32,
    r"local_attention|indexer_budget": 8,
    r"num_uid_rope_pairs": 2,
    r"max_position_embeddings": 4096,
    r"(mamba_)?chunk_size|mamba_d_state|ssm_state_size": 16,
}
_NARROW = {
    r"(.*_)?(hidden_size|embed_dim|hidden_dim|embedding_size|embedding_dim|emb_dim)": WIDTH,
    r"d_model|n_embd|dim|projection_dim|output_dim|word_embed_proj_dim|output_proj_dims": WIDTH,
    r"upsample_groups": WIDTH,
    r".*(num_key_value_heads|num_kv_heads)": 2,
    r"(.*_)?(attention_heads|num_heads|n_heads?|num_key_heads|num_value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_dim|d_kv|dim_head|d_head|kv_channels|.*_lora_rank": 16,
    r"mamba_d_head": 32,
}
_REQUIRED = {
    "head_dim", "moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts",
    "num_experts_per_tok", "prediction_length", "top_k_experts", "vocab_size",
}  # fmt: skip
"""Some default configs leave these `None`, though their models need them."""


def configs(kind):
    """Functions that make a config, the smallest first. The later ones keep more of the default,
    for an architecture whose fields depend on each other in ways that their names do not show."""
    for narrow, shallow in ((True, True), (True, False), (False, True), (False, False)):
        yield functools.cache(functools.partial(_config, kind, narrow, shallow))


def _config(kind, narrow, shallow):
    default = CONFIG_MAPPING[kind](**copy.deepcopy(PARTS.get(kind, {})))
    return _Shrinker(default, narrow, shallow).shrink(default)


class _Shrinker:
    """Shrinks a config and its parts alike, so that they still fit together."""

    def __init__(self, default, narrow, shallow):
        self.narrow, self.shallow = narrow, shallow
        self.rules = _ALWAYS | (_NARROW if narrow else {})
        self.widths = set(_widths(default.to_dict())) if narrow else set()
        self.tokens = {}

    def shrink(self, config, changes=()):
        if config.model_type == "timm_backbone":  # timm is no dependency.
            stages = [index or 1 for index in config.out_indices]
            return ResNetConfig(hidden_sizes=[WIDTH] * 4, depths=[1] * 4, out_indices=stages)
        default = config.to_dict()
        for name in ("model_type", "transformers_version", "per_layer_config"):
            default.pop(name, None)
        changes = copy.deepcopy(FIELDS.get(config.model_type, {})) | dict(changes)
        fields = {}
        for name, value in default.items():
            if isinstance(part := vars(config).get(name), PreTrainedConfig):
                fields[name] = self.shrink(part, changes.pop(name, ()))
            else:
                fields[name] = self._field(name, value)
        heads = default.get("num_attention_heads")
        if heads and default.get("num_key_value_heads", 0) in (None, heads):  # Not grouped.
            fields["num_key_value_heads"] = fields["num_attention_heads"]
        if "qk_rope_head_dim" in default and default.get("head_dim") == default["qk_rope_head_dim"]:
            fields["head_dim"] = fields["qk_rope_head_dim"]
        if self.narrow:
            _narrow_image(fields)
            _narrow_rotary_sections(config, fields)
        if self.shallow:
            _drop_layers(fields)
        return type(config)(**fields | changes)

    def _field(self, name, value):
        if re.search(r"token_(ids?|index)$|_patch_id$", name):
            return self._token(value)
        size = next((size for rule, size in self.rules.items() if re.fullmatch(rule, name)), None)
        if size is not None and (value is None and name in _REQUIRED):
            return size
        if size is not None and type(value) is int and value > 0:
            return size if size == WIDTH else min(size, value)
        if re.search(r"(dim|hidden_sizes?|input_size|output_size|channels|width)$", name):
            if type(value) is int and value in self.widths and "patch" not in name:
                return WIDTH
            if isinstance(value, list) and value and all(x == value[0] for x in value):
                return [self._field(name, x) for x in value]
        return value

    def _token(self, value):
        if isinstance(value, list | tuple):
            return [self._token(item) for item in value]
        if type(value) is not int or value < 200:
            return value
        return self.tokens.setdefault(value, 200 + len(self.tokens))


def _widths(fields):
    """The sizes that become `WIDTH`. Other fields that equal them probably must go on doing so."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _widths(value)
        elif name in ("hidden_size", "d_model", "encoder_hidden_dim") and type(value) is int:
            yield value


def _narrow_image(fields):
    size, patch = fields.get("image_size"), fields.get("patch_size", 16)
    if "image_grid_pinpoints" in fields:
        fields["image_grid_pinpoints"] = [[56, 112], [112, 56]]
    if type(size) is int and type(patch) is int and "depths" not in fields:
        fields["image_size"] = min(size, 4 * patch)


def _narrow_rotary_sections(config, fields):
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        keys = getattr(config, "ignore_keys_at_rope_validation", None) or ()
        if "mrope_section" in rope or "mrope_section" in keys:
            pairs = int(8 * rope.get("partial_rotary_factor", 1))
            side = pairs * 3 // 8
            rope["mrope_section"] = [pairs - 2 * side, side, side]


def _drop_layers(fields):
    """Keep the first two layers, and the first of each other kind."""
    for name, depth in [*fields.items()]:
        if not _DEPTH.fullmatch(name) or type(depth) is not int or depth <= 2 or "depths" in fields:
            continue
        lists = {key: x for key, x in fields.items() if isinstance(x, list) and len(x) == depth}
        kinds = [
            [x[i] for x in lists.values() if isinstance(x[i], str) or x[i] in (0, 1)]
            for i in range(depth)
        ]
        kept = sorted({0, 1, *map(kinds.index, kinds)})
        fields[name] = len(kept)
        fields.update({key: [x[i] for i in kept] for key, x in lists.items()})
        for key in fields.keys() - lists.keys():
            if re.search("_indexes$|^cross_attention_layers$", key) and fields[key]:
                fields[key] = [len(kept) - 1]
        if fields.get("first_k_dense_replace"):
            fields["first_k_dense_replace"] = 1
    if isinstance(fields.get("depths"), list):
        fields["depths"] = [min(depth, 2) for depth in fields["depths"]]
    elif "stage_names" in fields and "num_hidden_layers" in fields:
        for name in ("stage_names", "out_features", "out_indices"):
            fields.pop(name, None)
