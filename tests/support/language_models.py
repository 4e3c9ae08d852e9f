"""Tiny language models of several families, and prompts for them."""

import torch
import transformers

SMALL = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.3}
LLAMA = SMALL | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_TWO = LLAMA | {"num_hidden_layers": 2}
_EXPERTS = _TWO | {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, **SMALL),
    "llama": lambda: transformers.LlamaConfig(**_TWO),
    "qwen": lambda: transformers.Qwen2Config(**_TWO, tie_word_embeddings=True),
    "gemma": lambda: transformers.Gemma3TextConfig(
        **_TWO, head_dim=16, sliding_window=8, layer_types=["sliding_attention", "full_attention"]
    ),
    "phi": lambda: transformers.Phi3Config(**_TWO),
    "experts": lambda: transformers.MixtralConfig(**_EXPERTS),
    "deepseek": lambda: transformers.DeepseekV3Config(
        **_TWO
        | {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
        **dict.fromkeys(["moe_intermediate_size", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32),
        first_k_dense_replace=1,
        qk_rope_head_dim=16,
    ),
    "batched-experts": lambda: transformers.MixtralConfig(**_EXPERTS, experts_implementation="batched_mm"),
}


def language_model(name, dtype=torch.float32, **changes):
    config = CONFIGS[name]()
    config.update(changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def random_prompts(batch=1, padded=False):
    for length in (5, 9, 3, 17):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[0, :1] = 0 if padded else 1
        yield {"input_ids": torch.randint(2, 300, (batch, length)) * mask, "attention_mask": mask}
