"""A keyphrase vector is concatenated with the context vector (WriterForcing, section 4.1.2).

storygen train --config=context_concat_itf --data stories.csv --workdir runs/context_concat_itf
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import ITF_EXPONENT, make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    config.model.keyphrases = "concat"
    config.loss.itf_exponent = ITF_EXPONENT
    return config
