"""An auxiliary loss aligns attention with the keyphrase scores (WriterForcing, section 4.1.4).

storygen train --config=keyphrase_loss --data stories.csv --workdir runs/keyphrase_loss
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    config.loss.keyphrase_weight = 0.9
    return config
