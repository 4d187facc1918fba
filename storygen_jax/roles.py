"""Roles: which columns a network reads and generates, and which parameters it uses."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.common_types import Batch, Params
from storygen_jax.config.model_schema import (
    CausalSettings,
    ConvolutionalSettings,
    IncrementalSettings,
    LstmSettings,
    ModelSettings,
    RecurrentSettings,
    TransformerSettings,
)
from storygen_jax.data.examples import COLUMNS
from storygen_jax.decoding.decoder import Decoder
from storygen_jax.errors import StorygenError
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.likelihood import compute_token_losses
from storygen_jax.networks.base import Network, NetworkOutput
from storygen_jax.networks.causal import CausalTransformer
from storygen_jax.networks.convolutional import ConvolutionalNetwork, Fusion
from storygen_jax.networks.incremental import IncrementalNetwork
from storygen_jax.networks.lstm import LstmNetwork, Tagger
from storygen_jax.networks.recurrent import RecurrentNetwork
from storygen_jax.networks.transformer import Transformer
from storygen_jax.runtime.backend import get_compiler_options
from storygen_jax.text.codec import Codec

SHARED = "shared"
"""The `params_key` of all roles of a causal network."""


@dataclass(frozen=True)
class RoleSpec:
    """A role as a recipe declares it, independent of the network. `Role` documents the fields."""

    sources: tuple[str, ...]
    target: str
    shared_submodules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Role:
    """A network bound to its columns and parameters.

    Attributes:
        network: The Flax module.
        params_key: The entry of `ModelVariables.params` that the network uses.
        sources: Names of the input columns, in the network's order.
        target: Name of the output column.
        shared_submodules: Other entries of the params, which the network contains as submodules.
    """

    network: Network
    params_key: str
    sources: tuple[str, ...]
    target: str
    shared_submodules: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The sources, then the target."""
        return (*self.sources, self.target)

    def predict(
        self, variables: ModelVariables, batch: Batch, dropout_key: Array | None = None
    ) -> NetworkOutput:
        """Runs the network with teacher forcing.

        Args:
            variables: Parameters of all networks.
            batch: The role's columns, each [B, T].
            dropout_key: Enables dropout.
        """
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        return self.bind_method(variables, "__call__")(
            self._get_sources(batch), batch[self.target], rngs=rngs
        )

    def compute_log_probabilities(
        self, variables: ModelVariables, batch: Batch, dropout_key: Array | None = None
    ) -> Array:
        """Returns the log-probability of each target token under `predict`, [B, T]; zero on padding."""
        return -compute_token_losses(self.predict(variables, batch, dropout_key), batch[self.target])

    def make_decoder(self, variables: ModelVariables, batch: Batch) -> Decoder:
        """Returns the network's decoding functions, bound to `variables` and the sources in `batch`."""
        sources = self._get_sources(batch)
        return Decoder(
            len(sources[0]),
            functools.partial(self.bind_method(variables, "init_decode_state"), sources),
            self.bind_method(variables, "decode_step"),
        )

    def bind_method(self, variables: ModelVariables, method: str) -> Callable[..., Any]:
        """Returns the network's `method`, applied with this role's part of `variables`."""
        collections = {"params": self._select_params(variables.params)}
        if variables.base is not None:
            collections = {"params": variables.base, "adapters": collections["params"]}
        if variables.tiles is not None:
            collections["tiles"] = self._select_params(variables.tiles)
        return functools.partial(self.network.apply, collections, method=method)

    def _select_params(self, params: Params) -> Params:
        return params[self.params_key] | {name: params[name] for name in self.shared_submodules}

    def _get_sources(self, batch: Batch) -> list[Array]:
        return [batch[name] for name in self.sources]


def get_params_key(role_name: str, model: ModelSettings) -> str:
    """Returns the entry of the params that the role `role_name` uses in a model of settings `model`."""
    return SHARED if isinstance(model, CausalSettings) else role_name


def build_role(name: str, spec: RoleSpec, model: ModelSettings, codec: Codec, dtype: DTypeLike) -> Role:
    """Builds the network for a role.

    Args:
        name: Name of the role.
        spec: Its columns.
        model: Selects the kind and size of the network.
        codec: Supplies the vocabulary size and the knowledge graph.
        dtype: Precision of the matrix products.
    """
    network = _build_network(spec, model, codec, dtype)
    return Role(network, get_params_key(name, model), spec.sources, spec.target, spec.shared_submodules)


def _build_network(spec: RoleSpec, model: ModelSettings, codec: Codec, dtype: DTypeLike) -> Network:
    vocabulary_size = codec.vocabulary.size
    match model:
        case RecurrentSettings():
            return RecurrentNetwork(vocabulary_size, dtype, model)
        case IncrementalSettings():
            return IncrementalNetwork(vocabulary_size, dtype, model, codec.graph)
        case TransformerSettings():
            layer_count = model.story_encoder_layers if spec.sources[0] == "story" else model.encoder_layers
            return Transformer(vocabulary_size, dtype, model, layer_count, len(spec.sources) > 1)
        case LstmSettings() if spec.target == "tags":
            return Tagger(vocabulary_size, dtype, model)
        case LstmSettings():
            return LstmNetwork(vocabulary_size, dtype, model, is_hierarchical=spec.sources == ("history",))
        case ConvolutionalSettings() if spec.shared_submodules:
            return Fusion(vocabulary_size, dtype, model)
        case ConvolutionalSettings():
            return ConvolutionalNetwork(vocabulary_size, dtype, model)
        case CausalSettings():
            markers = tuple(str(COLUMNS[name].marker) for name in (*spec.sources, spec.target))
            return CausalTransformer(vocabulary_size, dtype, model, markers)
    raise StorygenError(f"model.kind {model.kind} generates no text")


def init_role_params(roles: Mapping[str, Role], seed: int) -> Params:
    """Returns random parameters for each distinct `params_key` of `roles`, determined by `seed`."""
    roles_by_key = {role.params_key: role for role in roles.values()}

    def init_network_params(role: Role, key: Array) -> Params:
        tokens = jnp.ones((1, 2), jnp.int32)
        params = role.network.init(key, [tokens] * len(role.sources), tokens)["params"]
        return {name: tree for name, tree in params.items() if name not in role.shared_submodules}

    return init_params(
        lambda key: {
            name: init_network_params(role, jax.random.fold_in(key, index))
            for index, (name, role) in enumerate(roles_by_key.items())
        },
        seed,
    )


def init_params(initializer: Callable[[Array], Params], seed: int) -> Params:
    """Compiles `initializer` and calls it with a PRNG key derived from `seed`."""
    # The default PRNG takes several times as long to compile, once for each of the many parameters.
    key = jax.random.key(seed, impl="rbg")
    return jax.jit(initializer, compiler_options=get_compiler_options(quick=True))(key)
