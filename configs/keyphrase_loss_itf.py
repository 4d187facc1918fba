"""WriterForcing's best model: the keyphrase attention loss with ITF.

storygen train --config=keyphrase_loss_itf --data stories.csv --workdir runs/keyphrase_loss_itf
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import ITF_EXPONENT, make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    config.loss.keyphrase_weight = 0.9
    config.loss.itf_exponent = ITF_EXPONENT
    return config
