"""Pre-packed weight matrices, for CPU matrix products with few rows.

XLA's CPU kernel packs its right operand into column tiles for every product, which at beam size 4 costs more
than the product itself. Its AVX-512 kernel uses pre-packed tiles without copying. On other CPUs the matrix is
stored transposed and used as the left operand. Layers use either layout if the `tiles` collection has it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE_WIDTH = 64
MAX_TILED_ROWS = 32
"""With more rows than this, the untiled product is at least as fast."""


def has_avx512() -> bool:
    """Returns whether NumPy detects AVX-512 on this CPU."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())
    return "X86_V4" in extensions or "AVX512F" in extensions  # NumPy >= 2.4 and < 2.4, respectively.


def tile_params(params: dict[str, Any], use_column_tiles: bool) -> dict[str, Any]:
    """Packs every kernel and embedding table for `matmul_tiled`.

    Args:
        params: A parameter tree. An embedding table is packed as the output projection [D, V].
        use_column_tiles: Splits each matrix into tiles of `TILE_WIDTH` columns; otherwise transposes it.

    Returns:
        The `tiles` collection, with the same paths as `params`.
    """
    tiles: dict[str, Any] = {
        name: tile_params(subtree, use_column_tiles)
        for name, subtree in params.items()
        if isinstance(subtree, dict)
    }
    pack_matrix = _split_into_column_tiles if use_column_tiles else _transpose_matrix
    if "kernel" in params:
        tiles["kernel"] = pack_matrix(np.asarray(params["kernel"]))
    if "table" in params:
        tiles["table"] = pack_matrix(np.asarray(params["table"]).T)
    return tiles


def compute_tiled_matmul(rows: Array, tiles: Array, column_count: int) -> Array:
    """Multiplies `rows` by a matrix packed by `tile_params`.

    Args:
        rows: The left operand [N, D].
        tiles: Column tiles [tile_count, D, TILE_WIDTH], or the transposed matrix [column_count, D].
        column_count: Number of columns of the original matrix.

    Returns:
        The product [N, column_count].
    """
    if tiles.ndim == 2:
        return force_row_major(tiles @ force_row_major(rows.T)).T
    product = jnp.broadcast_to(rows, (len(tiles), *rows.shape)) @ tiles
    return product.swapaxes(0, 1).reshape(len(rows), -1)[:, :column_count]


def force_row_major(x: Array) -> Array:
    """Materializes `x` in row-major order. A transpose folded into a product selects a slower XLA kernel."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _transpose_matrix(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.T)


def _split_into_column_tiles(matrix: np.ndarray) -> np.ndarray:
    """Returns tiles [tile_count, D, TILE_WIDTH]; the last is zero-padded."""
    offsets = range(0, matrix.shape[1], TILE_WIDTH)
    tiles = np.zeros((len(offsets), len(matrix), TILE_WIDTH), matrix.dtype)
    for tile, offset in zip(tiles, offsets, strict=True):
        columns = matrix[:, offset : offset + TILE_WIDTH]
        tile[:, : columns.shape[1]] = columns
    return tiles
