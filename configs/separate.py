"""SEPARATE: one Transformer from title to outline, another from outline to story (Drissi et al. 2018).

storygen train --config=separate --data stories.csv --workdir runs/separate
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_explainable_plots_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_explainable_plots_config(size)
    config.recipe = "separate"
    return config
