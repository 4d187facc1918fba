"""LATENT trained by variational inference (Explainable Plots, Table 4).

storygen train --config=latent_vi --data stories.csv --workdir runs/latent_vi
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_explainable_plots_config(size)
    config.recipe = "latent"
    config.joint.update(objective="variational", estimator="exact")
    return config
