"""PyTorch training with fused Adam, equal-length batches, and logits for non-padding tokens only."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from benchmarks.peers.models import BOS, DEVICE, PAD, AttentionalGru, Workload, build_bart, pad_sequences

Batch = dict[str, Tensor]
Runner = Callable[[], int]


def make_gru_runner(
    workload: Workload, compile_function: Callable[[Any], Any] = lambda function: function
) -> Runner:
    """Returns a function that trains the GRU on `workload` and returns the story count."""
    model = AttentionalGru(workload).to(DEVICE)
    model.decode_step = compile_function(model.decode_step)

    @compile_function
    def compute_token_loss(features: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(model.output(torch.tanh(model.readout(features))), target)

    def compute_loss(batch: Batch) -> Tensor:
        features = model(batch["context"], _shift_right(batch["ending"]))
        token_indices = batch["token_indices"]
        return compute_token_loss(
            features.flatten(0, 1)[token_indices], batch["ending"].flatten()[token_indices]
        )

    return _make_training_runner(workload, model, compute_loss, "ending", len)


def make_transformer_runner(
    workload: Workload, compile_function: Callable[[Any], Any] = lambda function: function
) -> Runner:
    """Returns a function that trains BART on `workload` and returns the story token count."""
    model = build_bart(workload)
    smoothing = workload["settings"]["loss"]["label_smoothing"]

    def compute_loss(batch: Batch) -> Tensor:
        hidden = _compute_decoder_states(model, batch["title"], batch["story"])
        token_indices = batch["token_indices"]
        logits = model.lm_head(hidden.flatten(0, 1)[token_indices])
        return cross_entropy(logits, batch["story"].flatten()[token_indices], label_smoothing=smoothing)

    return _make_training_runner(
        workload, model, compile_function(compute_loss), "story", lambda rows: sum(map(len, rows))
    )


def make_joint_stage_runner(workload: Workload) -> Runner:
    """Returns a function that trains on `workload` with LATENT's default gradient estimator.

    Concatenated sources replace LATENT's more expensive two-source Transformer. The summarizer's
    log-probability has no gradient, so it is omitted.
    """
    planner = build_bart(workload).eval()
    generator = build_bart(workload)
    summarizer = build_bart(workload, "story_encoder_layers").eval()

    def sample_outlines(model: nn.Module, source: Tensor, count: int) -> Tensor:
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": workload["longest"]["outline"]}
        samples = model.generate(source, attention_mask=source != PAD, num_return_sequences=count, **options)
        return samples[:, 1:]

    def compute_log_probability(model: nn.Module, source: Tensor, target: Tensor) -> Tensor:
        logits = model.lm_head(_compute_decoder_states(model, source, target)).flatten(0, 1)
        losses = cross_entropy(logits, target.flatten(), ignore_index=PAD, reduction="none")
        return -losses.view_as(target).sum(1)

    def compute_loss(batch: Batch) -> Tensor:
        title = batch["title"]
        story = batch["story"]
        with torch.no_grad():
            outlines = sample_outlines(planner, title, 2)
            planner_outline = outlines[::2]
            baseline_outline = outlines[1::2]
            summarizer_outline = sample_outlines(summarizer, torch.cat([story, title], 1), 1)
            baseline = compute_log_probability(generator, torch.cat([title, baseline_outline], 1), story)
        reward = compute_log_probability(generator, torch.cat([title, planner_outline], 1), story)
        reinforce_term = (reward.detach() - baseline) * compute_log_probability(
            planner, title, planner_outline
        )
        return (-compute_log_probability(planner, title, summarizer_outline) - reward - reinforce_term).mean()

    return _make_training_runner(workload, nn.ModuleList([planner, generator]), compute_loss, "story", len)


# On a GPU, each shape is recorded as a CUDA graph. That is not possible for the GRU's recurrent step.
_COMPILE_OPTIONS = {"mode": "reduce-overhead", "dynamic": False} if DEVICE == "cuda" else {"dynamic": True}
make_compiled_gru_runner = functools.partial(
    make_gru_runner, compile_function=functools.partial(torch.compile, dynamic=True)
)
make_compiled_transformer_runner = functools.partial(
    make_transformer_runner, compile_function=functools.partial(torch.compile, **_COMPILE_OPTIONS)
)


def _shift_right(target: Tensor) -> Tensor:
    return pad(target[:, :-1], (1, 0), value=BOS)


def _compute_decoder_states(bart: nn.Module, source: Tensor, target: Tensor) -> Tensor:
    return bart.model(source, source != PAD, _shift_right(target), use_cache=False).last_hidden_state


def _make_training_runner(
    workload: Workload,
    model: nn.Module,
    compute_loss: Callable[[Batch], Tensor],
    target_column: str,
    count_units: Callable[[Any], int],
) -> Runner:
    """Returns a function that takes one optimizer step per batch and returns the unit count."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    clip_norm = workload["settings"]["train"]["clip_norm"]
    batches = [{name: pad_sequences(rows) for name, rows in batch.items()} for batch in workload["batches"]]
    for batch in batches:
        batch["token_indices"] = batch[target_column].flatten().nonzero()[:, 0]

    def run_workload() -> int:
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = compute_loss(batch)
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
        assert loss.isfinite().item(), f"training diverged: loss is {loss.item()}"
        return sum(count_units(batch[target_column]) for batch in workload["batches"])

    return run_workload
