"""Preprocesses a dataset before training."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from storygen_jax.api.inputs import resolve_data_files, resolve_settings
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.data.prepare import Dataset, prepare_dataset
from storygen_jax.errors import require


def prepare(
    config: PathLike | ConfigDict,
    data: Paths = (),
    *,
    validation: Paths = (),
    test: Paths = (),
    overrides: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Dataset:
    """Reads, splits and tokenizes the stories as `train` does, and caches the result.

    Args:
        config: Packaged config name, config file or `ConfigDict`.
        data: Story files. Defaults to the sample stories.
        validation: Files of an explicit validation split.
        test: Files of an explicit test split.
        overrides: Setting values by dotted key.
        encoding: Text encoding of the files.
        columns: Column name by field, for columns that do not have a common name.

    Returns:
        The encoded dataset.
    """
    settings = resolve_settings(config, overrides)
    require(settings.model.kind != "bert", "the judge has no prepare step; run train directly")
    files = resolve_data_files(data, validation, test, encoding, columns)
    base_codec = None
    if getattr(settings.model, "pretrained", ""):
        # Deferred: importing the networks takes longer than reading a cached dataset.
        from storygen_jax.pretrained.base_model import BaseModel

        base = BaseModel.from_settings(settings)
        base_codec = base.make_codec(settings) if base else None
    return prepare_dataset(files, settings.task, settings.data, base_codec)
