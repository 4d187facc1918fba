"""One decoder of 25M parameters that plans, writes, continues, infills, summarizes and ends stories.

storygen train --config=multitask --data stories.csv --workdir runs/multitask
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import enable_multitask_recipe, make_cased_causal_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_cased_causal_config(size)
    enable_multitask_recipe(config, sample_count=16)
    config.multitask.update(passes=4, rename_share=0.3)
    config.train.epochs //= config.multitask.passes
    return config
