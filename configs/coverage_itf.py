"""A coverage loss penalizes repeated attention to a position (WriterForcing, section 4.1.3).

storygen train --config=coverage_itf --data stories.csv --workdir runs/coverage_itf
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import ITF_EXPONENT, make_writerforcing_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_writerforcing_config(size)
    # Eq. 10 has no keyphrases, but Table 5 varies their count for this model, so it uses keyphrase addition.
    config.model.keyphrases = "add"
    config.loss.coverage_weight = 1.0
    config.loss.itf_exponent = ITF_EXPONENT
    return config
