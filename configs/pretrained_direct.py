"""Direct fine-tuning of a pretrained model from title to story, with no outline.

storygen train --config=pretrained_direct --data stories.csv --workdir runs/pretrained_direct
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_pretrained_config


def get_config(size: str = "paper") -> ConfigDict:
    return make_pretrained_config(size)
