"""What the general rules for configs and inputs cannot tell about an architecture."""

import functools

import torch
from torch import ones, tensor

_SEEDED = torch.Generator().manual_seed(0)
randn = functools.partial(torch.randn, generator=_SEEDED)
randint = functools.partial(torch.randint, generator=_SEEDED)

_TOWERS = {"vision_config": {}, "audio_config": {}}
_ASSISTANT = {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}

PARTS = {
    "embedding_gemma2": {"vision_config": {}},
    "gemma4": _TOWERS,
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified": _TOWERS,
}
"""Arguments for the default config, which otherwise lacks these parts or cannot be made."""


def _rope(*sections):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections]}


def _layers(*kinds, field="layer_types"):
    return {"num_hidden_layers": len(kinds), field: [*kinds]}


_SHARED_KEYS = _layers(*["sliding_attention", "full_attention"] * 2) | {"num_kv_shared_layers": 2}
_ALL_SHARED = {"text_config": {"num_kv_shared_layers": 4}}
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4, "IMGIMGBZ": 5}}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
_DETECTOR = {"num_queries": 8}
_OMNI_TOKENS = {"vision_start_token_id": 190, "position_id_per_seconds": 25}
_SMALL_PROMPTS = {"prompt_encoder_config": {"image_size": 64, "image_embedding_size": 4}}
_SAM_VISION = {"num_pos_feats": 32, "output_channels": 64, "window_size": 2}
_SAM_TOWER = {"downsample_channels": [64, 64], "window_size": 2}
_SAM2_PROMPTS = {"prompt_encoder_config": {"image_size": 128}}
_NAVIT_LAYER = {"insert_layer_id": 0, "image_token_id": 190}
_CODEC_SIZES = {"encoder_hidden_size": 2, "quantization_dim": 128}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_SPARSE = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}

FIELDS = {
    "align": {"projection_dim": 80},
    "align_vision_model": {"width_coefficient": 0.25, "depth_coefficient": 0.25},
    "apertus1p5": {
        "image_token_offset": 256,
        "audio_token_offset": 272,
        "vision_config": _VQ | {"codebook_size": 16},
        "audio_config": {"codebook_size": 16},
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bailing_hybrid": {"num_expert_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 190},
    "blt": {
        "global_config": {"encoder_cross_output_size": 128},
        "encoder_hash_byte_group_vocab": 64,
        "patch_in_forward": False,
        "num_hidden_layers": 2,
    },
    "chameleon": _VOCABULARY_MAP,
    "chameleon_vqgan": _VQ,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(2, 3, 3)}},
    "csm": {"num_codebooks": 4, "depth_decoder_config": {"num_codebooks": 4}},
    "csm_depth_decoder_model": {"num_codebooks": 16},
    "d_fine": _DETECTOR,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _layers("dense", "sparse", field="mlp_layer_types"),
    "deepseek_ocr2_sam_vision_model": _SAM_TOWER,
    "deimv2": _DETECTOR,
    "depth_pro": {
        "patch_size": 56,
        "scaled_images_ratios": [1],
        "scaled_images_overlap_ratios": [0.0],
        "scaled_images_feature_dims": [64],
        "intermediate_hook_ids": [1, 0],
    },
    "diffusion_gemma": {"canvas_length": 4},
    "diffusion_gemma_text": {"global_head_dim": 16},
    "dory": _layers("sliding_attention", "full_attention", "sliding_attention")
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "emu3": _VOCABULARY_MAP,
    "emu3_vqgan": _VQ | {"attn_resolutions": [1], "hidden_size": 32},
    "ernie4_5_vl_moe_text": {"rope_parameters": _rope(3, 3, 2)},
    "esmfold2": {"atom_encoder": {"output_dim": 384}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [32, 64, 128, 256]},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "gemma3n_text": _SHARED_KEYS
    | {"activation_sparsity_pattern": [0.0] * 4, "intermediate_size": 64},
    "gemma4_assistant": _ALL_SHARED,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16, "sliding_window": 64},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gemma4_unified_assistant": _ALL_SHARED,
    "glm5_next_text": {"index_topk": 4, "index_kpool": 2},
    "granite4_vision": {"deepstack_layer_map": [(-1, 0)], "downsample_rate": "2/4"},
    "granitemoehybrid": _layers("linear_attention", "full_attention"),
    "grounding-dino": _DETECTOR,
    "hy_v4_vl_text": {"rope_parameters": _rope(2, 1, 1)},
    "instructblip": {"image_token_index": 190},
    "instructblipvideo": {"video_token_index": 190},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": _VQ,
    "kolibri1_1": _layers("sliding_attention", "indexed_attention")
    | {
        "kv_source_layers": None,
        "index_layers": None,
        "index_num_heads": 1,
        "index_topk": 4,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "kosmos-2": {"latent_query_num": 4},
    "kyutai_speech_to_text": {"num_codebooks": 2},
    "layoutlmv3": {"input_size": 64},
    "lfm2_moe": _layers("conv", "full_attention") | {"num_dense_layers": 1},
    "llama4_vision_model": {
        "intermediate_size": 256,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
        "vision_output_dim": 64,
    },
    "lw_detr_vit": {"image_size": 64, "num_windows": 1},
    "lw_detr": _DETECTOR
    | {"projector_scale_factors": [1.0], "group_detr": 1, "num_feature_levels": 1},
    "minicpm_ocr": _NAVIT_LAYER,
    "minicpmv4_6": _NAVIT_LAYER,
    "minicpmv4_7": _NAVIT_LAYER,
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "mm-grounding-dino": _DETECTOR,
    "moonshine_streaming": {"num_key_value_heads": 4},
    "moshi_depth": {"num_codebooks": 9},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "muse_spark_audio": {"hidden_sizes": [8, 8, 8, 8]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron_h": {"n_groups": 1},
    "neucodec": _CODEC_SIZES,
    "phi4_multimodal_audio": dict.fromkeys(
        ("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 64
    ),
    "pix2struct_text_model": {"initializer_range": 0.02},
    "pp_doclayout_v2": _DETECTOR,
    "pp_doclayout_v3": _DETECTOR,
    "pp_doclayout_v4": _DETECTOR,
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_5_omni_thinker": _OMNI_TOKENS,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen3_omni_moe_thinker": _OMNI_TOKENS,
    "qwen4_exp_text": _SPARSE | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 5},
    "rf_detr": _DETECTOR,
    "rt_detr": _DETECTOR,
    "rt_detr_v2": _DETECTOR,
    "sam": _SMALL_PROMPTS,
    "sam2": _SAM2_PROMPTS,
    "sam2_hiera_det_model": {
        "image_size": [128, 128],
        "hidden_size": 16,
        "embed_dim_per_stage": [16, 32, 64, 128],
        "num_attention_heads": 1,
        "blocks_per_stage": [1, 2, 2, 1],
        "global_attention_blocks": [4],
    },
    "sam2_vision_model": {
        "backbone_channel_list": [128, 64, 32, 16],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    },
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},
    "sam3_tracker": {
        "prompt_encoder_config": {"image_size": 56},
        "vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    },
    "sam_hq": _SMALL_PROMPTS | {"mask_decoder_config": {"vit_dim": 64}},
    "sam_hq_vision_model": _SAM_VISION,
    "sam_vision_model": _SAM_VISION,
    "step3p5": {"sliding_window": 5},
    "swin": {"embed_dim": 24, "hidden_size": 192, "image_size": 64, "window_size": 2},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0, "attention_dropout": 0.0},
    "unlimited_ocr_sam_vision_model": _SAM_TOWER,
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "voxtral": {"audio_token_id": 190, "audio_config": {"intermediate_size": 256}},
    "xclip_vision_model": {"num_frames": 2},
    "xcodec": {"acoustic_model_config": {"encoder_hidden_size": 2}, "codebook_dim": 128},
    "xcodec2": _CODEC_SIZES,
    "xmod": {"default_language": "en_XX"},
    "zamba": _layers("linear_attention", "hybrid", "hybrid", field="layers_block_type")
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": _layers("linear_attention", "hybrid", field="layers_block_type")
    | {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1],
        "mamba_headdim": 16,
    },
    "zoedepth": {
        "bottleneck_features": 64,
        "backbone_config": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]},
    },
}
"""Values that replace those of the general rules, by `model_type`. A dict for a part goes to it."""


def _integers(*shape):
    return ones(*shape, dtype=torch.long)


def _audio(**inputs):
    return {"audio": inputs}


def _image(**inputs):
    return {"image": inputs}


def _features(**inputs):
    return {"features": inputs}


_TILES = {"pixel_values": randn(2, 1, 4, 3, 56, 56), "aspect_ratio_ids": _integers(2, 1)}
_TILES["aspect_ratio_mask"] = _integers(2, 1, 4)
_NAVIT = _image(pixel_values=randn(1, 3, 16, 16 * 32), target_sizes=tensor([[4, 4]] * 2))
_PATCHES = _features(flattened_patches=randint(1, 4, (2, 9, 66)).float(), attention_mask=ones(2, 9))
_PROMPT = {
    "text_features": randn(2, 5, 64),
    "text_mask": tensor([[True] * 5, [True] * 3 + [False] * 2]),
}
_SAM3_ENCODER = _features(
    vision_features=[randn(2, 64, 4, 4)], vision_pos_embeds=[randn(2, 64, 4, 4)], **_PROMPT
)
_SAM3_DECODER = _features(
    vision_features=randn(2, 16, 64), vision_pos_encoding=randn(2, 16, 64),
    spatial_shapes=tensor([[4, 4]]), **_PROMPT,
)  # fmt: skip
_SAM3_MASKS = _features(
    decoder_queries=randn(2, 3, 64), backbone_features=[randn(2, 64, n, n) for n in (16, 8, 4)],
    encoder_hidden_states=randn(2, 16, 64), prompt_features=randn(2, 5, 64),
)  # fmt: skip
_KEYS = dict.fromkeys(
    ("full_attention", "sliding_attention"), (randn(2, 2, 9, 16), randn(2, 2, 9, 16))
)
_DRAFT = _features(
    input_ids=None,
    inputs_embeds=randn(2, 1, 128),
    shared_kv_states=_KEYS,
    position_ids=8 * _integers(2, 1),
)
_STACKED = _audio(
    input_features=randn(2, 15, 160), input_features_mask=torch.arange(3).expand(2, 3) < 1
)
_MERGED = _image(pixel_values=randn(32, 40, 40, 3), image_grid_thw=tensor([[1, 4, 4]] * 2))
_EMBEDDED = _features(
    input_ids=None, inputs_embeds=randn(2, 9, 64), position_ids=torch.arange(9).expand(3, 2, 9)
)
_CODEC = _audio(input_values=randn(2, 1, 2560), input_features=randn(2, 8, 160))
_OMNI_AUDIO = _audio(input_features=randn(128, 64), feature_lens=tensor([40, 24]))
_POOLED = _features(
    image_features=randn(2, 16, 128), pooled_patches_idx=torch.arange(16).view(4, 4)
)

INPUTS = {
    "clap": _audio(input_features=randn(2, 1, 64, 64), is_longer=None),
    "colqwen2": _image(pixel_values=randn(2, 16, 1176), image_grid_thw=tensor([[1, 4, 4]] * 2)),
    "decision_transformer": _features(
        states=randn(2, 9, 17),
        actions=randn(2, 9, 4),
        returns_to_go=randn(2, 9, 1),
        timesteps=_integers(2, 9),
        attention_mask=_integers(2, 9),
    ),
    "deepseek_ocr2_encoder": _features(inputs_embeds=randn(2, 9, 64), num_patches=4),
    "deepseek_vl_hybrid": _image(
        pixel_values=randn(2, 3, 64, 64), high_res_pixel_values=randn(2, 3, 64, 64)
    ),
    "dia": _features(decoder_input_ids=randint(20, (2, 7, 9))),
    "dia_decoder": _features(
        input_ids=randint(20, (2, 7, 9)),
        encoder_hidden_states=randn(2, 5, 64),
        attention_mask=_integers(2, 7),
    ),
    "diffusion_gemma": _image(
        pixel_values=randn(2, 36, 768).sigmoid(),
        image_position_ids=torch.cartesian_prod(*[torch.arange(6)] * 2).expand(2, -1, -1),
    ),
    "florence_vision": _image(hidden_states=randn(2, 3, 64, 64)),
    "fuyu": _image(pixel_values=randn(2, 3, 2700)),
    "gemma4_assistant": _DRAFT,
    "gemma4_unified_assistant": _DRAFT,
    "granite_speech": _STACKED,
    "granite_speech_plus": _STACKED,
    "fun_asr_nano": _audio(input_features=randn(2, 16, 560), input_features_mask=_integers(2, 16)),
    "fun_asr_nano_encoder": _audio(
        input_features=randn(2, 16, 560), input_features_mask=_integers(2, 16)
    ),
    "granite_docling": _image(
        pixel_values=randn(2, 1, 3, 64, 64), pixel_attention_mask=ones(2, 1).bool()
    ),
    "idefics": _image(pixel_values=randn(2, 1, 3, 56, 56), image_attention_mask=_integers(2, 9, 1)),
    "idefics2_perceiver": _features(context=randn(2, 9, 64), attention_mask=_integers(2, 9)),
    "inkling2": _MERGED,
    "inkling2_loop": _MERGED,
    "inkling2_vision": _MERGED,
    "inkling_audio": _features(audio_input_ids=_integers(2, 9, 80)),
    "instructblip": _image(pixel_values=randn(2, 3, 56, 56), qformer_input_ids=_integers(2, 3)),
    "instructblipvideo": {
        "video": {"pixel_values": randn(2, 1, 3, 56, 56), "qformer_input_ids": _integers(2, 3)}
    },
    "inkling_mm_model": _image(pixel_values=randn(2, 2, 40, 40, 3)),
    "kosmos-2": _image(
        pixel_values=randn(2, 3, 56, 56),
        image_embeds_position_mask=(torch.arange(9) // 4 == 1).long().repeat(2, 1),
    ),
    "kyutai_speech_to_text": _features(
        input_ids=randint(20, (2, 9, 3)), attention_mask=_integers(2, 9)
    ),
    "liquid_codec": _audio(input_features=randn(2, 1923, 16)),
    "liquid_codec_encoder": _audio(input_features=randn(2, 1923, 16)),
    "minicpm_ocr": _NAVIT,
    "minicpm_ocr_vision": _NAVIT,
    "minicpmv4_6": _NAVIT,
    "minicpmv4_6_vision": _NAVIT,
    "minicpmv4_7": _NAVIT,
    "minicpmv4_7_vision": _NAVIT,
    "liquid_codec_decoder": _features(latents=randn(2, 48, 9)),
    "mllama": _image(**_TILES, cross_attention_mask=_integers(2, 10, 1, 4)),
    "mllama_vision_model": _image(**_TILES),
    "molmo2_adapter": _POOLED,
    "molmo3_adapter": _POOLED,
    "molmo2_vision": _image(pixel_values=randn(2, 729, 588)),
    "molmo3_vision": _image(pixel_values=randn(2, 729, 588)),
    "neucodec": _CODEC,
    "xcodec": _audio(input_values=randn(2, 1, 2560)),
    "xcodec2": _CODEC,
    "neomme": _image(pixel_values=randn(8, 3072)),
    "oneformer": _image(pixel_values=randn(2, 3, 64, 64), task_inputs=ones(2, 77)),
    "paddleocr_vl": _image(
        pixel_values=randn(32, 3, 14, 14), image_grid_thw=tensor([[1, 4, 4]] * 2)
    ),
    "phi4_multimodal_audio": _audio(hidden_states=randn(2, 64, 80), mask=None),
    **{
        f"pp_ocr{size}_rec": _image(pixel_values=randn(2, 3, 48, 96))
        for size in ("v5_mobile", "v5_server", "v6_small")
    },
    "pop2piano": _audio(input_ids=None, input_features=randn(2, 9, 64)),
    "phi4_multimodal": _audio(
        audio_input_features=randn(2, 64, 80), audio_embed_sizes=tensor([1, 1])
    ),
    "pix2struct": _PATCHES,
    "pix2struct_vision_model": _PATCHES,
    "qwen2_5_omni_talker": _EMBEDDED,
    "qwen3_omni_moe_talker_text": _EMBEDDED,
    "qwen2_5_omni_audio_encoder": _OMNI_AUDIO,
    "qwen3_omni_moe_audio_encoder": _OMNI_AUDIO,
    "sam3_detr_decoder": _SAM3_DECODER,
    "sam3_lite_text_detr_decoder": _SAM3_DECODER,
    "sam3_detr_encoder": _SAM3_ENCODER,
    "sam3_lite_text_detr_encoder": _SAM3_ENCODER,
    "sam3_mask_decoder": _SAM3_MASKS,
    "sam3_lite_text_mask_decoder": _SAM3_MASKS,
    "timesfm": _features(
        past_values=randn(2, 128), past_values_padding=torch.zeros(2, 128), freq=_integers(2, 1)
    ),
    "unlimited_ocr_vision_encoder": _features(patch_embeds=randn(2, 64, 4, 4)),
    "video_llama_3": _image(
        pixel_values=randn(32, 768),
        image_grid_thw=tensor([[1, 4, 4]] * 2),
        image_merge_sizes=_integers(2),
    ),
    "video_llama_3_vision": _image(
        pixel_values=randn(32, 768), grid_thw=tensor([[1, 4, 4]] * 2), merge_sizes=_integers(2)
    ),
    "voxtral_realtime": _audio(input_features=randn(2, 128, 72)),
    "voxtral_realtime_text": _features(t_cond=randn(1, 1, 64)),
}
"""Inputs by modality, in place of the general ones. Token ids are added if the model takes any."""
