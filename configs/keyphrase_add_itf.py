"""Keyphrase scores are added to the attention (WriterForcing, section 4.1.1).

storygen train --config=keyphrase_add_itf --data stories.csv --workdir runs/keyphrase_add_itf
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import ITF_EXPONENT, make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    config.model.keyphrases = "add"
    config.loss.itf_exponent = ITF_EXPONENT
    return config
