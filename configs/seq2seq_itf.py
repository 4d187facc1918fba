"""The baseline with the inverse token frequency loss (WriterForcing, section 4.2).

storygen train --config=seq2seq_itf --data stories.csv --workdir runs/seq2seq_itf
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import ITF_EXPONENT, make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    config.loss.itf_exponent = ITF_EXPONENT
    return config
