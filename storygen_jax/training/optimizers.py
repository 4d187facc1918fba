"""Optimizers and learning-rate schedules."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from storygen_jax.config.schema import TrainSettings


def make_schedule(settings: TrainSettings, peak_learning_rate: float, total_steps: int) -> optax.Schedule:
    """Returns a learning-rate schedule: linear warmup, then the decay that `settings.schedule` names.

    Args:
        settings: Supplies `schedule` and `warmup`.
        peak_learning_rate: Learning rate at the end of warmup.
        total_steps: Length of the stage, over which the "linear" schedule decays.
    """
    # Without the cap, a short run such as fine-tuning on few stories would end during warmup.
    warmup_steps = max(
        min(settings.warmup, total_steps // 5) if settings.schedule == "linear" else settings.warmup, 1
    )

    def compute_learning_rate(completed_steps: Any) -> jax.Array:
        step = completed_steps + 1
        decay = {
            "constant": 1.0,
            "inverse_sqrt": jnp.sqrt(warmup_steps / step),
            "linear": (total_steps + 1 - step) / (total_steps + 1 - warmup_steps),
        }[settings.schedule]
        return peak_learning_rate * jnp.minimum(step / warmup_steps, decay)

    return compute_learning_rate


def make_optimizer(settings: TrainSettings, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns AdamW or Muon, preceded by optional global-norm clipping.

    Muon updates only layer kernels; embeddings and vectors use AdamW. Weight decay applies only to matrices.

    Args:
        settings: Supplies the optimizer's name and hyperparameters.
        schedule: Maps a step to its learning rate.
    """

    def make_weight_decay_mask(params: Any) -> Any:
        return jax.tree.map(lambda array: array.ndim == 2, params)

    def label_params_by_optimizer(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "muon" if path[-1].key == "kernel" else "adam", params)

    optimizer = optax.adamw(
        schedule,
        b2=settings.adam_beta2,
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        mask=make_weight_decay_mask,
    )
    if settings.optimizer == "muon":
        # consistent_rms scales Muon's updates to match Adam's, so both can use one learning rate.
        muon = optax.contrib.muon(schedule, weight_decay=settings.weight_decay, consistent_rms=0.2)
        optimizer = optax.partition({"muon": muon, "adam": optimizer}, label_params_by_optimizer)
    clipping = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return optax.chain(clipping, optimizer)
