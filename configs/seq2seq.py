"""WriterForcing's baseline: a GRU with attention (section 3.1).

storygen train --config=seq2seq --data stories.csv --workdir runs/seq2seq
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    return make_writerforcing_config(size)
