"""DIRECT: one Transformer from title to story (Explainable Plots, section 4.2).

storygen train --config=direct --data stories.csv --workdir runs/direct
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    return make_explainable_plots_config(size)
