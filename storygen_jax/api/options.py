"""The keyword options of `Model`'s methods."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from storygen_jax.config.loading import override_settings
from storygen_jax.config.schema import DecodeSettings
from storygen_jax.errors import require

METHOD_BY_OPTION = {
    **dict.fromkeys(("beam_size", "length_penalty"), "beam"),
    **dict.fromkeys(("samples", "temperature", "top_k", "top_p"), "sample"),
}


class DecodeOptions(TypedDict, total=False):
    """Overrides of a model's `DecodeSettings`. An option of one search method selects that method."""

    method: Literal["beam", "sample"]
    beam_size: int
    length_penalty: float
    samples: int
    temperature: float
    top_k: int
    top_p: float
    max_length: int
    sentences: int
    block_ngrams: int
    damp_repeats: bool
    guidance: float
    copy_penalty: float
    reuse_penalty: float
    stop_penalty: float
    surprise: float
    rerank: bool


class Options(DecodeOptions, total=False):
    """Decoding options and the sampling `seed`."""

    seed: int


class WriteOptions(Options, total=False):
    """The options of `Model.write`."""

    outline: str | Sequence[str | None] | None
    plan: DecodeOptions
    prefix: str | Sequence[str | None] | None
    require: Sequence[str]
    long: bool
    beats: Sequence[str] | Sequence[Sequence[str]]


class EndOptions(Options, total=False):
    """The options of `Model.end`."""

    keyphrases: Sequence[str]


def resolve_decode_settings(settings: DecodeSettings, options: Mapping[str, Any]) -> DecodeSettings:
    """Returns `settings` with `options` applied, including the search method that they imply."""
    methods = {options.get("method"), *map(METHOD_BY_OPTION.get, options)} - {None}
    require(len(methods) < 2, "choose options of beam search or of sampling, not both")
    return override_settings(settings, {**options, "method": methods.pop() if methods else settings.method})
