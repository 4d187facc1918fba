"""WriterForcing's coverage and keyphrase losses on attention weights."""

import jax.numpy as jnp
from jax import Array


def compute_coverage_loss(attention_BxTxS: Array, mask_BxT: Array) -> Array:
    """Computes WriterForcing Eq. 10: each step's overlap with the summed attention of all earlier steps.

    Args:
        attention_BxTxS: Attention weights.
        mask_BxT: False at target padding.

    Returns:
        The loss per step [B, T].
    """
    coverage_BxTxS = jnp.cumsum(attention_BxTxS, axis=1) - attention_BxTxS
    return jnp.minimum(attention_BxTxS, coverage_BxTxS).sum(-1) * mask_BxT


def compute_keyphrase_loss(
    attention_BxTxS: Array,
    keyphrase_scores_BxS: Array,
    mask_BxT: Array,
    mask_BxS: Array,
    rescale: bool = False,
    reduction: str = "mean",
) -> Array:
    """Computes WriterForcing Eq. 11 and 12: MSE(q, p), where q is the attention summed over the target.

    Args:
        attention_BxTxS: Attention weights.
        keyphrase_scores_BxS: The keyphrase distribution p, which sums to 1.
        mask_BxT: False at target padding.
        mask_BxS: False at source padding.
        rescale: Normalizes q to sum to 1; otherwise it sums to the target length.
        reduction: "mean" or "sum" over source positions.

    Returns:
        The loss per example [B]; zero if the context has no keyphrase.
    """
    summed_attention_BxS = (attention_BxTxS * mask_BxT[..., None]).sum(1)
    if rescale:
        summed_attention_BxS /= jnp.maximum(mask_BxT.sum(1, keepdims=True), 1)
    errors_B = (jnp.square(summed_attention_BxS - keyphrase_scores_BxS) * mask_BxS).sum(1)
    if reduction == "mean":
        errors_B /= jnp.maximum(mask_BxS.sum(1), 1)
    return errors_B * keyphrase_scores_BxS.any(1)
