"""Beam search with transformers' `generate`, over batches sorted by length."""

import functools
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peers.models import DEVICE, PAD, Workload, build_bart, pad_sequences

BATCH_SIZE = 32 if DEVICE == "cpu" else 1024
RESERVED_TOKEN_COUNT = 5
"""Number of storygen-jax's special tokens, which precede the base model's token IDs."""


def make_bart_runner(workload: Workload) -> Callable[[], int]:
    """Returns a function that decodes `workload` with a randomly initialized BART."""
    return _make_beam_search_runner(workload, build_bart(workload), workload["title"], "right")


def make_llama_runner(workload: Workload, dtype: torch.dtype = torch.float32) -> Callable[[], int]:
    """Returns a function that decodes `workload` with its pretrained base model in `dtype`."""
    model = AutoModelForCausalLM.from_pretrained(workload["base"], dtype=dtype).to(DEVICE)
    prompts = [
        [max(token - RESERVED_TOKEN_COUNT, 1) for token in title + outline]
        for title, outline in zip(workload["title"], workload["outline"], strict=True)
    ]
    return _make_beam_search_runner(workload, model, prompts, "left")


make_llama_bfloat16_runner = functools.partial(make_llama_runner, dtype=torch.bfloat16)
"""Uses transformers' default dtype, which is less precise than that of the other implementations."""


def _make_beam_search_runner(
    workload: Workload, model: torch.nn.Module, prompts: list[list[int]], padding_side: str
) -> Callable[[], int]:
    prompts = sorted(prompts, key=len)
    model = model.eval()
    length_options = {"min_new_tokens": workload["written"], "max_new_tokens": workload["written"]}

    @torch.inference_mode()
    def run_workload() -> int:
        for start in range(0, len(prompts), BATCH_SIZE):
            batch = pad_sequences(prompts[start : start + BATCH_SIZE], padding_side)
            options = {"attention_mask": batch != PAD, "num_beams": workload["beam"], "pad_token_id": PAD}
            model.generate(batch, **options, **length_options).cpu()
        return len(prompts)

    return run_workload
