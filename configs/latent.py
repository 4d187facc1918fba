"""LATENT: planner, generator and summarizer, pre-trained and then trained jointly (Explainable Plots).

storygen train --config=latent --data stories.csv --workdir runs/latent
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_explainable_plots_config(size)
    config.recipe = "latent"
    return config
