"""WriterForcing on a pretrained model: keyphrases in the prompt, and the ITF loss.

storygen train --config=pretrained_ending --data stories.csv --workdir runs/pretrained_ending
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_pretrained_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_pretrained_config(size)
    config.task = "ending"
    config.model.keyphrases = "prompt"
    config.loss.itf_exponent = 0.1
    config.decode.update(guidance=1.0, stop_penalty=1.5, copy_penalty=1.0)
    return config
