"""LATENT without the summarizer, and so without the KL term (Explainable Plots, Table 3).

storygen train --config=latent_no_summarizer --data stories.csv --workdir runs/latent_no_summarizer
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_explainable_plots_config(size)
    config.recipe = "latent"
    config.joint.summarizer = "none"
    return config
