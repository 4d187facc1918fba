"""LATENT trained jointly from random weights (Explainable Plots, Table 3).

storygen train --config=latent_no_pretraining --data stories.csv --workdir runs/latent_no_pretraining
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_explainable_plots_config(size)
    config.recipe = "latent"
    config.joint.update(pretrain=False, estimator="exact", length_factor=1.0, rate_factor=1.0)
    return config
