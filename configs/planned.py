"""PLANNED: a storyline of one word for each sentence, then the story (Yao et al. 2019, static schema).

storygen train --config=planned --data stories.csv --workdir runs/planned
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_lstm_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_lstm_config(size)
    config.recipe = "planned"
    config.data.outline = "storyline"
    config.plan.block_ngrams = 1
    return config
