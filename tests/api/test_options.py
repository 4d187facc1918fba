"""Tests that the API and the CLI expose every decoding setting."""

import dataclasses
from typing import get_type_hints

import pytest

from storygen_jax.api.options import DecodeOptions, Options
from storygen_jax.cli.parser import DECODE_FLAGS, parse_arguments
from storygen_jax.config.schema import DecodeSettings


def test_cli_and_api_expose_all_decode_settings():
    assert set(DECODE_FLAGS) == set(Options.__annotations__) == {"seed", *vars(DecodeSettings())}


def test_decode_options_have_exactly_the_fields_and_types_of_decode_settings():
    assert get_type_hints(DecodeOptions) == get_type_hints(DecodeSettings)


@pytest.mark.parametrize("command", ["write", "end"])
def test_cli_has_flag_for_each_decode_setting(command):
    defaults = dataclasses.asdict(DecodeSettings())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in defaults.items()]
    arguments = parse_arguments([command, "A text.", *flags])
    assert {name: str(getattr(arguments, name)) for name in defaults} == {
        name: str(value) for name, value in defaults.items()
    }
