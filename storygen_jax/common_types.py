"""Type aliases that several layers share."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Sequence[PathLike]

type PyTree = Any
"""Arrays in any nesting of dictionaries, lists and tuples."""

type Params = dict[str, Any]
"""The parameter tree of each network, by name."""

type Batch = Mapping[str, Any]
"""A padded NumPy or JAX array [B, T] for each column, by name."""

type EncodedExample = Mapping[str, Sequence[Any]]
"""The unpadded values of one example for each column, by name."""
