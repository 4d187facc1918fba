"""SKELETON: a skeleton, then its sentence, until the story ends (Xu et al. 2018).

storygen train --config=skeleton --data stories.csv --workdir runs/skeleton
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_lstm_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_lstm_config(size)
    config.recipe = "skeleton"
    config.data.mark_sentences = True
    # Beam search would prefer the empty skeleton, which ends the story, to any long one.
    config.plan.beam_size = 1
    return config
