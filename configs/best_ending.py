"""The bundled ending model: WriterForcing's methods, applied at decoding time. See docs/model-card.md.

storygen train --config=best_ending --init-from runs/best_story --data stories.csv --workdir runs/best_ending
"""

from ml_collections import ConfigDict

from storygen_jax.config.presets import make_causal_config


def get_config(size: str = "paper") -> ConfigDict:
    config = make_causal_config(size)
    config.task = "ending"
    config.loss.prompt_weight = 0.6
    config.decode.update(surprise=0.2, guidance=1.9, length_penalty=0.0, stop_penalty=2.4, reuse_penalty=3.0)
    # Surprise and guidance both favor tokens of the context, which increases copying.
    config.decode.copy_penalty = 1.0
    return config
