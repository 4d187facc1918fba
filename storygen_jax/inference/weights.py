"""Loads the parameters that inference needs from a run."""

from jax.typing import DTypeLike

from storygen_jax.common_types import Params, PathLike
from storygen_jax.errors import require
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.recipes.registry import TRAINING_ONLY_ROLES, list_pretraining_stages
from storygen_jax.roles import SHARED
from storygen_jax.runs.run import Run
from storygen_jax.runtime.backend import get_activation_dtype
from storygen_jax.runtime.logging import log_info
from storygen_jax.runtime.sharding import make_inference_mesh


def load_inference_params(run: Run, checkpoint: str) -> Params:
    """Returns the `checkpoint` parameters of `run`, without the networks that only training needs.

    Raises:
        StorygenError: If the generator still has its random initial parameters.
    """
    progress, params = run.load_checkpoint(checkpoint)
    if checkpoint == "best" and run.is_unimproved(progress):
        log_info(
            f"the best weights of {run.path} are those of its --init-from model, because no validation "
            "improved on them; --checkpoint latest selects the fine-tuned weights"
        )
    stage_names = list_pretraining_stages(run.settings)
    if "generator" in stage_names and not run.metadata.fine_tuned_from:
        generator_stage = stage_names.index("generator")
        # An export has no progress.
        require(
            progress.get("stage", generator_stage) >= generator_stage,
            f"{run.path} has not begun to train its generator; resume its training first",
        )
    omitted_names = list(TRAINING_ONLY_ROLES)
    if "summarizer" in stage_names and not run.metadata.fine_tuned_from:
        summarizer_stage = stage_names.index("summarizer")
        if progress.get("stage", summarizer_stage) < summarizer_stage:
            omitted_names.append("summarizer")  # Its parameters are still random.
    return {name: tree for name, tree in params.items() if name not in omitted_names}


def load_merged_params(
    run: Run, checkpoint: str, base_directory: PathLike | None, dtype: DTypeLike
) -> Params:
    """Returns `load_inference_params`, with any LoRA adapters merged into their base model.

    Args:
        run: The run or export.
        checkpoint: "best" or "latest".
        base_directory: Local copy of the base model.
        dtype: Precision of the matrix products.
    """
    params = load_inference_params(run, checkpoint)
    base = BaseModel.from_run(run, base_directory)
    if base is None:
        return params
    mesh = make_inference_mesh(run.settings.mesh)
    return {SHARED: base.load_params(run.codec, params[SHARED], mesh, get_activation_dtype(dtype))}
