"""Recurrent cells.

The input projection, `project`, is outside the recurrence, so one matrix product covers a whole sequence.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from storygen_jax.layers.linear import Dense, compute_matmul


class GRU(nn.Module):
    """A gated recurrent unit with `width` hidden units."""

    width: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.project = Dense(3 * self.width, self.dtype)
        self.kernel = self.param("kernel", nn.initializers.glorot_uniform(), (self.width, 3 * self.width))

    def __call__(self, state: Array, projected: Array) -> Array:
        """Returns the next state from `state` [..., D] and the `projected` input [..., 3 * D]."""
        reset_x, update_x, candidate_x = jnp.split(projected, 3, axis=-1)
        recurrent = compute_matmul(state, self.kernel, self.dtype, self.get_variable("tiles", "kernel"))
        reset_h, update_h, candidate_h = jnp.split(recurrent, 3, axis=-1)
        update_gate = jax.nn.sigmoid(update_x + update_h)
        return update_gate * state + (1 - update_gate) * jnp.tanh(
            candidate_x + jax.nn.sigmoid(reset_x + reset_h) * candidate_h
        )

    def scan_sequence(self, x_SxBxD: Array, mask_SxB: Array) -> tuple[Array, Array]:
        """Runs the cell over a time-major sequence, from a zero state.

        Args:
            x_SxBxD: Inputs, before projection.
            mask_SxB: False at positions that leave the state unchanged.

        Returns:
            The final state [B, D] and the state after every position [S, B, D].
        """

        def update_state(state: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            projected, mask = step_inputs
            state = jnp.where(mask[:, None], self(state, projected), state)
            return state, state

        projected = self.project(x_SxBxD)
        return lax.scan(update_state, jnp.zeros((x_SxBxD.shape[1], self.width)), (projected, mask_SxB))


LstmState = tuple[Array, Array]
"""The hidden state and the cell state."""


class LSTM(nn.Module):
    """An LSTM cell with `width` hidden units and a forget-gate bias of 1."""

    width: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.project = Dense(4 * self.width, self.dtype)
        self.kernel = self.param("kernel", nn.initializers.glorot_uniform(), (self.width, 4 * self.width))

    def __call__(self, state: LstmState, projected: Array) -> LstmState:
        """Returns the next state from `state` and the `projected` input [..., 4 * D]."""
        hidden, cell = state
        recurrent = compute_matmul(hidden, self.kernel, self.dtype, self.get_variable("tiles", "kernel"))
        input_gate, forget_gate, candidate, output_gate = jnp.split(projected + recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(forget_gate + 1) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell

    def scan_sequence(
        self,
        x_BxSxD: Array,
        mask_BxS: Array,
        initial_state: LstmState | None = None,
        reset_mask_BxS: Array | None = None,
        reverse: bool = False,
    ) -> tuple[LstmState, Array]:
        """Runs the cell over a batch-major sequence.

        Args:
            x_BxSxD: Inputs, before projection.
            mask_BxS: False at positions that leave the state unchanged.
            initial_state: A pair of [B, D] arrays; zeros if None.
            reset_mask_BxS: True at positions before which the state is reset to zero.
            reverse: Scans from the last position to the first.

        Returns:
            The final state and the hidden state at every position [B, S, D].
        """

        def update_state(
            state: LstmState, step_inputs: tuple[Array, Array, Array | None]
        ) -> tuple[LstmState, Array]:
            projected, mask, reset_mask = step_inputs
            input_state = state
            if reset_mask is not None:
                input_state = (state[0] * ~reset_mask[:, None], state[1] * ~reset_mask[:, None])
            state = jax.tree.map(
                lambda new, old: jnp.where(mask[:, None], new, old), self(input_state, projected), state
            )
            return state, state[0]

        zeros = jnp.zeros((len(x_BxSxD), self.width))
        inputs = (
            self.project(x_BxSxD.swapaxes(0, 1)),
            mask_BxS.T,
            None if reset_mask_BxS is None else reset_mask_BxS.T,
        )
        final_state, outputs = lax.scan(
            update_state, initial_state or (zeros, zeros), inputs, reverse=reverse
        )
        return final_state, outputs.swapaxes(0, 1)


class BiLSTM(nn.Module):
    """A bidirectional LSTM with `width` hidden units per direction."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x_BxSxD: Array, mask_BxS: Array, end_mask_BxS: Array | None = None
    ) -> tuple[Array, Array]:
        """Encodes a sequence in both directions.

        Args:
            x_BxSxD: Inputs.
            mask_BxS: False at padding.
            end_mask_BxS: True at the last position of each segment. Segments are encoded independently.

        Returns:
            The forward and the backward outputs, each [B, S, width].
        """
        start_mask_BxS = None if end_mask_BxS is None else jnp.roll(end_mask_BxS, 1, axis=1)
        forward = LSTM(self.width, self.dtype, name="forward")
        backward = LSTM(self.width, self.dtype, name="backward")
        return (
            forward.scan_sequence(x_BxSxD, mask_BxS, reset_mask_BxS=start_mask_BxS)[1],
            backward.scan_sequence(x_BxSxD, mask_BxS, reset_mask_BxS=end_mask_BxS, reverse=True)[1],
        )
