"""IE+GA: incremental encoding with graph attention over ConceptNet (Guan et al. 2019).

storygen train --config=ie_ga --data stories.csv --triples assertions.csv.gz --workdir runs/ie_ga
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_incremental_config


def get_config(size: str = "paper") -> ConfigDict:
    return make_incremental_config(size)
