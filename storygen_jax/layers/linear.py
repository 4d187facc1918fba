"""Matrix products, and the layers that consist of one.

Under bfloat16 the operands of these products are rounded. The result has the dtype of the input.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from storygen_jax.kernels.tiled_matmul import MAX_TILED_ROWS, compute_tiled_matmul, force_row_major
from storygen_jax.tokens import EOS, NEG_INF, RESERVED_TOKEN_COUNT


def compute_matmul(x: Array, kernel: Array, dtype: DTypeLike, tiles: Array | None = None) -> Array:
    """Multiplies the last axis of `x` by `kernel`.

    Args:
        x: Inputs, shape [..., input_features].
        kernel: Shape [input_features, output_features].
        dtype: Precision of the operands.
        tiles: `kernel` in the layout of `kernels.tiled_matmul`, used for few rows.

    Returns:
        The product, in the dtype of `x`; shape [..., output_features].
    """
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype == jnp.bfloat16:
        product = rows @ kernel.astype(x.dtype)
    elif dtype == jnp.bfloat16:
        product = _multiply_bfloat16(rows, kernel)
    elif tiles is not None and len(rows) <= MAX_TILED_ROWS:
        product = compute_tiled_matmul(rows, tiles, kernel.shape[1])
    else:
        product = rows @ kernel
    return product.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _multiply_bfloat16(x: Array, kernel: Array) -> Array:
    return _multiply_bfloat16_forward(x, kernel)[0]


def _multiply_bfloat16_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    x = x.astype(jnp.bfloat16)
    kernel = kernel.astype(jnp.bfloat16)
    return _multiply_to_float32(x, kernel), (x, kernel)


def _multiply_bfloat16_backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # Autodiff would multiply by the float32 gradient, and so run both products in float32.
    x, kernel = operands
    gradient = gradient.astype(jnp.bfloat16)
    return _multiply_to_float32(gradient, kernel.T), _multiply_to_float32(x.T, gradient)


_multiply_bfloat16.defvjp(_multiply_bfloat16_forward, _multiply_bfloat16_backward)


def _multiply_to_float32(a: Array, b: Array) -> Array:
    if jax.default_backend() != "cpu":
        return jnp.dot(a, b, preferred_element_type=jnp.float32)
    # XLA's bfloat16 CPU kernel requires row-major matrices with no dimension below 32.
    if min(*a.shape, *b.shape) < 32:
        return a.astype(jnp.float32) @ b.astype(jnp.float32)
    return force_row_major(
        jnp.dot(force_row_major(a), force_row_major(b), preferred_element_type=jnp.float32)
    )


class Dense(nn.Module):
    """A linear layer from [..., input_features] to [..., features], with its LoRA adapter if it has one."""

    features: int
    dtype: DTypeLike
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = compute_matmul(x, kernel, self.dtype, self.get_variable("tiles", "kernel"))
        if self.has_variable("adapters", "down"):
            adapter = self.variables["adapters"]
            y += x @ adapter["down"].astype(x.dtype) @ adapter["up"].astype(x.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        return y


class Embedding(nn.Module):
    """A [vocabulary_size, width] table that embeds token ids and computes their logits."""

    vocabulary_size: int
    width: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.table = self.param(
            "table", nn.initializers.normal(self.width**-0.5), (self.vocabulary_size, self.width)
        )

    def __call__(self, tokens: Array) -> Array:
        rows = jnp.asarray(self.table)[tokens]
        if self.has_variable("adapters", "rows"):
            rows += jax.nn.one_hot(tokens, RESERVED_TOKEN_COUNT) @ self.get_variable("adapters", "rows")
        return rows

    @property
    def logits(self) -> Partial:
        """A pytree function from hidden states [..., D] to logits [..., V], so that a loss can apply it."""
        adapter_rows: Array | None = self.get_variable("adapters", "rows")
        tiles: Array | None = self.get_variable("tiles", "table")
        return Partial(functools.partial(_compute_logits, self.dtype), self.table, adapter_rows, tiles)


def _compute_logits(
    dtype: DTypeLike, table: Array, adapter_rows: Array | None, tiles: Array | None, hidden: Array
) -> Array:
    """PAD and BOS get probability zero, so that every sampled sequence can be scored."""
    logits = compute_matmul(hidden, table.T, dtype, tiles)
    if adapter_rows is not None:
        logits = logits.at[..., :RESERVED_TOKEN_COUNT].add(hidden @ adapter_rows.T)
    return logits.at[..., :EOS].set(NEG_INF)
