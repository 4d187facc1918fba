"""WriterForcing's Story-Cloze judge. --config.data.negatives=random reproduces the paper's setup.

storygen train --config=judge --data cloze_validation.csv --workdir runs/judge
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_bert_config


def get_config(size: str = "paper") -> ConfigDict:
    return make_bert_config(size)
