"""LATENT on a pretrained model: planner and generator share one set of adapters.

storygen train --config=pretrained_story --data stories.csv --workdir runs/pretrained_story
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_pretrained_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_pretrained_config(size)
    config.recipe = "latent"
    config.joint.update(
        summarizer="sumbasic", estimator="autodiff", extracted_share=0.5, length_factor=0.125, rate_factor=0.3
    )
    config.plan.update(
        method="sample", samples=4, temperature=0.7, top_k=20, reuse_penalty=2.0, stop_penalty=0.5
    )
    # Without guidance, a quarter of the stories ignore their title. Higher values insert it incoherently.
    config.plan.guidance = 1.5
    return config
