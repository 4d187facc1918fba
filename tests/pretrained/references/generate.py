"""Regenerates the tiny random checkpoints in this directory, with the logits that transformers computes.

Needs torch and transformers: python tests/pretrained/references/generate.py
"""

from pathlib import Path

import numpy as np
import torch
import transformers

TOKEN_IDS = [0, 35, 2, 33, 36, 30, 2, 33, 23, 32, 34, 5, 6, 7, 36, 30]
COMMON = {"vocab_size": 48, "bos_token_id": 0, "eos_token_id": 1}
LLAMA = {
    **COMMON,
    **{"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "rms_norm_eps": 0.01},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128},
}
LLAMA3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**COMMON, n_embd=8, n_head=2, n_layer=2, n_positions=64),
    "llama2": transformers.LlamaConfig(
        **LLAMA,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    ),
    "llama3": transformers.LlamaConfig(**LLAMA, rope_parameters=LLAMA3_ROPE),
    "mistral": transformers.MistralConfig(**LLAMA, head_dim=4, sliding_window=32),
    "qwen2": transformers.Qwen2Config(**LLAMA, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**LLAMA, head_dim=6),
}

for name, config in CONFIGS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Biases and norm scales are randomized too, so that omitting one changes the logits.
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    directory = Path(__file__).parent / name
    model.save_pretrained(directory, max_shard_size="10KB" if name == "llama3" else "1GB")
    (directory / "generation_config.json").unlink()
    logits = model(torch.tensor([TOKEN_IDS])).logits[0].numpy()
    np.savez(directory / "expected.npz", token_ids=TOKEN_IDS, logits=logits)
