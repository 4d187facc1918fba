"""HIERARCHICAL: a convolutional model, then a second one fused with it (Fan et al. 2018).

storygen train --config=hierarchical --data stories.csv --workdir runs/hierarchical
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_convolutional_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_convolutional_config(size)
    config.recipe = "fusion"
    return config
