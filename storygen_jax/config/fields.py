"""The base class of the settings dataclasses, which validates their fields' choices and ranges."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

from storygen_jax.errors import require

MAX_INT32 = 2**31 - 1


def make_bounded_field(default: float, low: float, high: float = MAX_INT32, description: str = "") -> Any:
    """Returns a dataclass field with `default` that `SettingsSection` validates against [low, high].

    `description` is the help text of the field's command-line flag, if it has one.
    """
    return dataclasses.field(default=default, metadata={"range": (low, high), "description": description})


@dataclass(frozen=True)
class SettingsSection:
    """Base class that validates each field against its declared choices or range."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if getattr(field.type, "__origin__", None) is Literal:
                choices = get_args(field.type)
                require(value in choices, f"{field.name} must be one of {', '.join(choices)}, not {value!r}")
            if "range" in field.metadata:
                low, high = field.metadata["range"]
                allowed_range = (
                    f"at least {low}" if high == MAX_INT32 and not value > high else f"from {low} to {high}"
                )
                require(low <= value <= high, f"{field.name} must be {allowed_range}, not {value}")
