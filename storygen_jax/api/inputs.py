"""Normalizes the config and path arguments of the public API."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from storygen_jax.common_types import PathLike, Paths
from storygen_jax.config.loading import load_config, override_settings, to_settings
from storygen_jax.config.schema import Settings
from storygen_jax.data.prepare import DataFiles
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.errors import require
from storygen_jax.storage import parse_path, read_json_file


def resolve_settings(config: PathLike | ConfigDict, overrides: Mapping[str, Any] | None) -> Settings:
    """Returns the settings of `config` (a name, .py file, run.json or `ConfigDict`) with `overrides`."""
    if not isinstance(config, ConfigDict) and os.fspath(config).endswith("run.json"):
        manifest = read_json_file(parse_path(config))
        has_config = isinstance(manifest, dict) and isinstance(manifest.get("config"), dict)
        require(has_config, f'{config} has no "config" object')
        return override_settings(to_settings(manifest["config"]), overrides or {})
    config_dict = config if isinstance(config, ConfigDict) else load_config(os.fspath(config))
    return override_settings(to_settings(config_dict), overrides or {})


def parse_path_list(paths: Paths) -> list[Path]:
    """Converts `paths`, a single path or a sequence of paths, to a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def resolve_data_files(
    data: Paths,
    validation: Paths = (),
    test: Paths = (),
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> DataFiles:
    """Collects the path arguments into `DataFiles`.

    Args:
        data: Story files. Defaults to the sample stories.
        validation: Files of an explicit validation split; requires `data`.
        test: Files of an explicit test split; requires `data`.
        encoding: Text encoding of the files.
        columns: Column name by field, for columns that do not have a common name.
    """
    data_paths = parse_path_list(data)
    validation_paths = parse_path_list(validation)
    test_paths = parse_path_list(test)
    require(data_paths or not (validation_paths or test_paths), "--validation and --test require --data")
    return DataFiles(data_paths or [SAMPLE_STORIES], validation_paths, test_paths, encoding, columns or {})
