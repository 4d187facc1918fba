"""The bundled title-to-story model: LATENT on one shared decoder. docs/model-card.md has its scores.

storygen train --config=best_story --data stories.csv --workdir runs/best_story
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_causal_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_causal_config(size)
    config.recipe = "latent"
    # A generator trained only on sampled outlines would learn to ignore them.
    config.joint.update(summarizer="sumbasic", estimator="autodiff", extracted_share=0.8, length_factor=0.025)
    # Without sampling and penalties, the most probable outline contains the title twice.
    config.plan.update(
        method="sample", samples=8, temperature=0.6, top_k=20, stop_penalty=1.0, reuse_penalty=4.0
    )
    # A length penalty would reward an overlong last sentence; the stop penalty lengthens all five.
    config.decode.update(length_penalty=0.0, stop_penalty=2.1, reuse_penalty=0.8)
    return config
