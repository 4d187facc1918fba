"""Loads ml-collections configs, applies overrides and converts them to immutable `Settings`."""

import dataclasses
import difflib
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from storygen_jax.config.fields import SettingsSection
from storygen_jax.config.model_schema import MODEL_SETTINGS_BY_KIND
from storygen_jax.config.schema import Settings
from storygen_jax.errors import StorygenError, require

CONFIG_SIZES = ("tiny", "small", "paper")
MACHINE_SPECIFIC_KEYS = (
    *("mesh.", "train.minutes", "train.accumulation", "train.precision", "train.quick_compile"),
    *("train.log_every", "train.validate_every", "train.validate_at_start", "train.log_samples"),
)
DECODE_SECTIONS = ("plan.", "decode.", "ending.")
RESUME_MUTABLE_KEYS = (
    *MACHINE_SPECIFIC_KEYS,
    *DECODE_SECTIONS,
    "data.use_outline_column",  # The data hash covers its effect.
    "train.steps",
    "train.epochs",
    "train.patience",
)
"""Settings that may differ when a run resumes."""

# configs/ is inside the package in a wheel, and next to the package in a source checkout.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
PACKAGED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


def list_packaged_configs() -> list[str]:
    """Returns the sorted names of the configs in `PACKAGED_CONFIG_DIRECTORY`."""
    return sorted(path.stem for path in PACKAGED_CONFIG_DIRECTORY.glob("*.py"))


def load_config(name: str | Path) -> ConfigDict:
    """Loads a packaged config or a config file.

    Args:
        name: `NAME[:SIZE]` or `FILE.py[:SIZE]`.

    Returns:
        The result of the file's `get_config`, called with SIZE if it is specified.
    """
    source = str(name)
    size = None
    if not source.endswith(".py") and ":" in source:
        source, size = source.rsplit(":", 1)
    if source.endswith(".py"):
        path = Path(source)
        if not path.is_file():
            raise StorygenError(f"config file {source} does not exist")
    elif source in list_packaged_configs():
        path = PACKAGED_CONFIG_DIRECTORY / f"{source}.py"
    else:
        raise StorygenError(
            f"unknown config {source!r}; choose a .py file or {', '.join(list_packaged_configs())}"
        )
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise StorygenError(f"{source} must define get_config()")
    return get_config() if size is None else get_config(size)


def to_config(settings: Settings) -> ConfigDict:
    """Converts `settings` to a `ConfigDict` that rejects new keys."""
    return ConfigDict(dataclasses.asdict(settings)).lock()


def to_settings(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Validates `config` and converts it to `Settings`. Omitted keys keep their defaults."""
    values = flatten_mapping(config.to_dict() if isinstance(config, ConfigDict) else config)
    kind = values.get("model.kind", Settings.model.kind)
    if kind not in MODEL_SETTINGS_BY_KIND:
        raise StorygenError(f"model.kind must be one of {', '.join(MODEL_SETTINGS_BY_KIND)}, not {kind!r}")
    return override_settings(Settings(), values, base={"model": MODEL_SETTINGS_BY_KIND[kind]()})


def override_settings[SectionT: SettingsSection](
    section: SectionT, values: Mapping[str, Any], base: Mapping[str, SettingsSection] | None = None
) -> SectionT:
    """Returns a validated copy of `section` with overrides applied.

    Args:
        section: Settings to copy.
        values: New values by dotted key. Each is parsed as the type of the setting that it replaces.
        base: Subsections to replace before applying `values`.
    """
    fields = {**vars(section), **(base or {})}
    current_values = flatten_mapping(
        {name: vars(value) if isinstance(value, SettingsSection) else value for name, value in fields.items()}
    )
    changes: dict[str, dict[str, Any]] = {"": {}}
    for key, value in values.items():
        if key not in current_values:
            raise StorygenError(f"unknown setting {key}{_suggest_closest_key(key, current_values)}")
        parent, _, name = key.rpartition(".")
        changes.setdefault(parent, {})[name] = _parse_setting_value(key, value, type(current_values[key]))
    fields.update(changes.pop(""))
    for parent, section_changes in changes.items():
        try:
            fields[parent] = dataclasses.replace(fields[parent], **section_changes)
        except StorygenError as error:
            raise StorygenError(f"{parent}.{error}") from None
    return type(section)(**fields)


def flatten_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested `values` into one dictionary with dotted keys."""
    flattened = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flattened.update({f"{key}.{name}": leaf for name, leaf in flatten_mapping(value).items()})
        else:
            flattened[key] = value
    return flattened


class SettingChange(NamedTuple):
    """The `old` and `new` values of one setting."""

    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.old} -> {self.new}"


def diff_mappings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, SettingChange]:
    """Returns the change of each key of `new` whose value differs in `old`."""
    return {key: SettingChange(old.get(key), value) for key, value in new.items() if old.get(key) != value}


def diff_settings(old: Settings, new: Settings) -> dict[str, SettingChange]:
    """Returns the change of each dotted key whose value differs between `old` and `new`."""
    return diff_mappings(flatten_mapping(dataclasses.asdict(old)), flatten_mapping(dataclasses.asdict(new)))


def require_unchanged_settings(changes: Mapping[str, SettingChange], message: str) -> None:
    """Raises `StorygenError` with `message` and one line per key if `changes` is not empty."""
    require(not changes, message + ":" + "".join(f"\n  {key}: {change}" for key, change in changes.items()))


def _suggest_closest_key(key: str, known_keys: Iterable[str]) -> str:
    matches = difflib.get_close_matches(key, list(known_keys), n=1, cutoff=0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


def _parse_setting_value(key: str, value: Any, value_type: type) -> Any:
    text = str(value)
    try:
        if value_type is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        return value_type(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number"}[value_type]
        raise StorygenError(f"{key} must be {expected}, not {value!r}") from None
