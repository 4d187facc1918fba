"""The arrays that networks are applied with."""

import dataclasses
from dataclasses import dataclass

import jax

from storygen_jax.common_types import Params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelVariables:
    """A pytree of everything that the roles of a model read.

    Attributes:
        params: The trainable parameters of each network. If `base` is set, these are LoRA adapters.
        base: The frozen parameters of a pretrained model, which no checkpoint contains.
        tiles: `params` in the layout of `kernels.tiled_matmul`, for decoding one input on a CPU.
    """

    params: Params
    base: Params | None = None
    tiles: Params | None = None

    def update_params(self, params: Params) -> "ModelVariables":
        """Returns a copy in which the networks of `params` replace those of the same name."""
        return dataclasses.replace(self, params=self.params | params)
