"""Small Transformers models with random weights, and a padded batch for them."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

DECODER = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3,
}  # fmt: skip
TINY = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {
        "sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3,
    },
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {
        "vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4,
        "decoder_start_token_id": 1, "eos_token_id": None,
    },
}  # fmt: skip
TOKENS = torch.randint(2, 64, (3, 10), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(10) >= torch.tensor([[0], [3], [7]])).long()


def tiny(kind, implementation="startile", **changes):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM
    config = AutoConfig.for_model(kind, **TINY.get(kind, {}) | changes)
    return auto.from_config(config, attn_implementation=implementation).eval()
