"""IE+GA (Guan et al. 2019): each sentence attends to the previous one and to its words' ConceptNet graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.config.model_schema import IncrementalSettings
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.layers.cells import LSTM, LstmState
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, scan_over_positions, shift_right
from storygen_jax.text.codec import Graph
from storygen_jax.tokens import BOS, NEG_INF, PAD, SEP


class SentenceMemory(NamedTuple):
    """The attention memory for one sentence of the context.

    Attributes:
        outputs_BxSxD: Hidden states of the whole context.
        graphs_BxSxE: Graph vectors of the whole context.
        mask_BxS: True at the positions of the sentence.
    """

    outputs_BxSxD: Array
    graphs_BxSxE: Array
    mask_BxS: Array


class RecurrentState(NamedTuple):
    """The state carried from one token to the next.

    Attributes:
        layer_states: The [B, K, D] state of each LSTM layer.
        output_BxKxD: The attention output, which is an input of the next step (input feeding).
    """

    layer_states: list[LstmState]
    output_BxKxD: Array


class GraphAttention(nn.Module):
    """Attention over the (head, relation, tail) triples of `graph` whose head is a given token."""

    graph: Graph
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Array, table_VxE: Array) -> Array:
        """Computes each token's graph vector: the attention-weighted sum of its triples' [head; tail].

        Args:
            tokens: Token ids of any shape.
            table_VxE: Token embeddings.

        Returns:
            Graph vectors [..., 2 * E], zero for a token with no triples.
        """
        heads, relations, tails = np.array(sorted(self.graph), int).reshape(-1, 3).T
        edge_indices = np.arange(len(heads)) - np.searchsorted(heads, heads)
        edges = np.zeros((len(table_VxE), edge_indices.max(initial=0) + 1, 2), np.int32)
        edges[heads, edge_indices] = np.stack([relations, tails], axis=1)
        relation_ids, tail_ids = jnp.moveaxis(jnp.asarray(edges)[tokens], -1, 0)

        width = table_VxE.shape[1]
        edge_mask = tail_ids != PAD
        head_vectors = table_VxE[tokens]
        tail_vectors = table_VxE[tail_ids]
        projected = Dense(width, self.dtype, name="head")(head_vectors)[..., None, :]
        projected += Dense(width, self.dtype, use_bias=False, name="tail")(tail_vectors)
        relation_embedding = Embedding(relations.max(initial=0) + 1, width, self.dtype, name="relations")
        energies = (relation_embedding(relation_ids) * jnp.tanh(projected)).sum(-1)
        weights = (jax.nn.softmax(jnp.where(edge_mask, energies, NEG_INF)) * edge_mask)[..., None]
        return jnp.concatenate([head_vectors * weights.sum(-2), (tail_vectors * weights).sum(-2)], axis=-1)


class IncrementalNetwork(Network):
    """Encodes a SEP-delimited context sentence by sentence, and decodes the ending as the next sentence."""

    settings: IncrementalSettings
    graph: Graph

    def setup(self) -> None:
        width = self.settings.width
        embedding_width = self.settings.embedding
        layer_count = self.settings.layers
        self.embedding = Embedding(self.vocabulary_size, embedding_width, self.dtype)
        self.knowledge = GraphAttention(self.graph, self.dtype)
        self.opening = [LSTM(width, self.dtype) for _ in range(layer_count)]  # Encodes the first sentence.
        self.layers = [LSTM(width, self.dtype) for _ in range(layer_count)]
        self.feed = Dense(4 * width, self.dtype, use_bias=False)
        self.queries = Dense(width + 2 * embedding_width, self.dtype, use_bias=False)
        self.combine = Dense(width, self.dtype, use_bias=False)
        self.output = Embedding(self.vocabulary_size, width, self.dtype)

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT`, and the context itself, with teacher forcing; see `Network`."""
        memory, state = self._encode_context(sources[0])

        def decode_position(
            self: IncrementalNetwork, state: RecurrentState, projected: Array
        ) -> tuple[RecurrentState, Array]:
            state = self._update_state(memory, state, projected)
            return state, state.output_BxKxD[:, 0]

        _, outputs = scan_over_positions(decode_position)(
            self, state, self._project_tokens(shift_right(target_BxT))[:, :, None]
        )
        return NetworkOutput(
            outputs, self.output.logits, source=NetworkOutput(memory.outputs_BxSxD, self.output.logits)
        )

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[SentenceMemory, DecodeState]:
        """Encodes the context and repeats its final state `hypothesis_count` times; see `Network`."""
        memory, state = self._encode_context(sources[0])
        return memory, DecodeState(jax.tree.map(lambda x: jnp.repeat(x, hypothesis_count, axis=1), state))

    def decode_step(
        self, memory: SentenceMemory, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        next_state = self._update_state(memory, state.per_hypothesis, self._project_tokens(tokens_BxK))
        return self.output.logits(next_state.output_BxKxD), DecodeState(next_state)

    def _encode_context(self, context_BxS: Array) -> tuple[SentenceMemory, RecurrentState]:
        """Returns the last sentence's memory and the final state.

        The input at position i is token i - 1, or BOS at a sentence start, so output i predicts token i.
        """
        inputs_BxS = shift_right(context_BxS)
        sentence_ids_BxS = jnp.where(context_BxS == PAD, -1, jnp.cumsum(inputs_BxS == SEP, axis=1))
        inputs_BxS = jnp.where(inputs_BxS == SEP, BOS, inputs_BxS)
        graphs = self.knowledge(inputs_BxS, self.embedding.table * self.settings.embedding**0.5)
        outputs = self._embed_tokens(inputs_BxS)
        layer_states = []
        for layer in self.opening:
            (hidden, cell), outputs = layer.scan_sequence(outputs, sentence_ids_BxS == 0)
            layer_states.append((hidden[:, None], cell[:, None]))

        def encode_position(
            self: IncrementalNetwork,
            carry: tuple[RecurrentState, Array],
            step_inputs: tuple[Array, Array, Array, Array],
        ) -> tuple[tuple[RecurrentState, Array], None]:
            state, outputs = carry
            projected, sentence_id_B, is_start_B, position = step_inputs
            memory = SentenceMemory(outputs, graphs, sentence_ids_BxS == sentence_id_B[:, None] - 1)
            input_state = state._replace(output_BxKxD=state.output_BxKxD * ~is_start_B[:, None, None])
            is_active = sentence_id_B[:, None, None] > 0
            state = jax.tree.map(
                lambda new, old: jnp.where(is_active, new, old),
                self._update_state(memory, input_state, projected),
                state,
            )
            output = jnp.where(is_active, state.output_BxKxD, outputs[:, position[0], None])
            return (state, outputs.at[:, position[0]].set(output[:, 0])), None

        zero_output = jnp.zeros_like(layer_states[0][0])
        positions = jnp.arange(context_BxS.shape[1])[None]
        projected = self._project_tokens(inputs_BxS)[:, :, None]
        (state, outputs), _ = scan_over_positions(encode_position)(
            self,
            (RecurrentState(layer_states, zero_output), outputs),
            (projected, sentence_ids_BxS, inputs_BxS == BOS, positions),
        )
        last_sentence_mask = sentence_ids_BxS == sentence_ids_BxS.max(1, keepdims=True)
        memory = SentenceMemory(outputs, graphs, last_sentence_mask)
        return memory, RecurrentState(state.layer_states, zero_output)

    def _update_state(
        self, memory: SentenceMemory, state: RecurrentState, projected_BxKxD: Array
    ) -> RecurrentState:
        """Runs one LSTM step and multi-source attention over `memory`.

        The paper's projections of the attention outputs are all linear, so `combine` merges them.
        """
        first_inputs = projected_BxKxD + self.feed(state.output_BxKxD)
        layer_states = [self.layers[0](state.layer_states[0], first_inputs)]
        for layer, layer_state in zip(self.layers[1:], state.layer_states[1:], strict=True):
            layer_states.append(layer(layer_state, layer.project(layer_states[-1][0])))
        hidden = layer_states[-1][0]
        queries = jnp.split(self.queries(hidden), [self.settings.width], axis=-1)
        context_vectors = [
            jax.nn.softmax(jnp.where(memory.mask_BxS[:, None], query @ source.mT, NEG_INF)) @ source
            for query, source in zip(queries, (memory.outputs_BxSxD, memory.graphs_BxSxE), strict=True)
        ]
        return RecurrentState(layer_states, self.combine(jnp.concatenate([hidden, *context_vectors], -1)))

    def _embed_tokens(self, tokens: Array) -> Array:
        return apply_dropout(
            self, self.embedding(tokens) * self.settings.embedding**0.5, self.settings.dropout
        )

    def _project_tokens(self, tokens: Array) -> Array:
        """Embeds `tokens` and applies the first LSTM layer's input projection."""
        return self.layers[0].project(self._embed_tokens(tokens))
