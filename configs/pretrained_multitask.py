"""One set of LoRA adapters on SmolLM2-360M for all the roles of the multitask recipe.

storygen train --config=pretrained_multitask --data stories.csv --workdir runs/pretrained_multitask
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import enable_multitask_recipe, make_pretrained_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_pretrained_config(size)
    if config.model.pretrained:
        config.model.pretrained = "HuggingFaceTB/SmolLM2-360M"
        config.train.learning_rate = 1e-3
    config.model.adapter_rank = 16
    enable_multitask_recipe(config, sample_count=8)
    config.multitask.update(passes=2, rename_share=0.05)
    config.train.epochs //= config.multitask.passes
    return config
