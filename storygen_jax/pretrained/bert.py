"""Converts a Hugging Face BERT checkpoint to the settings, word pieces and parameters of `Bert`."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from storygen_jax.common_types import Params
from storygen_jax.config.model_schema import BertSettings
from storygen_jax.errors import require
from storygen_jax.networks.bert import LAYER_NORM_EPSILON
from storygen_jax.pretrained.architectures import Config, require_config_values
from storygen_jax.pretrained.hub import TOKENIZER_CONFIG_FILENAME, TOKENIZER_FILENAME, PretrainedModel
from storygen_jax.storage import read_json_file

WORD_PIECES_FILENAME = "vocab.txt"
_CONFIG_KEYS = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
    "layers": "num_hidden_layers",
    "positions": "max_position_embeddings",
}


def load_bert(settings: BertSettings) -> tuple[BertSettings, list[str], Params]:
    """Loads the model that `settings.pretrained` names.

    Returns:
        `settings` with the model's sizes, case handling and revision; its word pieces; and all of `Bert`'s
        parameters except the classification head.
    """
    source = PretrainedModel.open(
        settings.pretrained,
        settings.revision,
        functools.partial(_import_config, settings),
        (WORD_PIECES_FILENAME, TOKENIZER_FILENAME),
    )
    word_pieces, is_cased = _read_word_pieces(source)
    settings = dataclasses.replace(
        _import_config(settings, source.config),
        pretrained=source.label,
        revision=source.revision,
        cased=is_cased,
    )
    params = _read_params(source, settings.layers)
    table = params["words"]["table"]
    require(
        len(word_pieces) <= len(table),
        f"{source.label} has {len(word_pieces):,} word pieces, but embeddings for only {len(table):,}",
    )
    params["words"]["table"] = table[: len(word_pieces)]
    return settings, word_pieces, params


def _import_config(settings: BertSettings, config: Config) -> BertSettings:
    require_config_values(
        {**config, "model_type": str(config.get("model_type"))},
        model_type=("bert",),
        hidden_act=("gelu",),
        position_embedding_type=("absolute",),
        type_vocab_size=(2,),
        layer_norm_eps=(LAYER_NORM_EPSILON,),
    )
    for key in _CONFIG_KEYS.values():
        require(isinstance(config.get(key), int), f"the pretrained model's config.json has no integer {key}")
    return dataclasses.replace(settings, **{name: config[key] for name, key in _CONFIG_KEYS.items()})


def _read_word_pieces(source: PretrainedModel) -> tuple[list[str], bool]:
    """Returns the word pieces in order of ID, and whether the model reads cased text."""
    tokenizer = _read_optional_json(source.directory / TOKENIZER_FILENAME)
    tokenizer_config = _read_optional_json(source.directory / TOKENIZER_CONFIG_FILENAME)
    if (source.directory / WORD_PIECES_FILENAME).is_file():
        word_pieces = source.read_text(WORD_PIECES_FILENAME).removesuffix("\n").split("\n")
    else:
        model = tokenizer.get("model", {})
        require(model.get("type", "WordPiece") == "WordPiece", f"{source.label} has no WordPiece tokenizer")
        word_pieces = sorted(model.get("vocab", ()), key=lambda piece: model["vocab"][piece])
    lowercases = tokenizer_config.get("do_lower_case", (tokenizer.get("normalizer") or {}).get("lowercase"))
    if lowercases is None:
        lowercases = not any(piece.isascii() and piece.isalpha() and piece.istitle() for piece in word_pieces)
    return word_pieces, not lowercases


def _read_optional_json(path: Path) -> Config:
    return read_json_file(path) if path.is_file() else {}


def _read_params(source: PretrainedModel, layer_count: int) -> Params:
    def read_tensor(name: str) -> np.ndarray:
        return source.read_tensor(name).astype(np.float32, copy=False)

    def convert_dense(*names: str) -> dict[str, np.ndarray]:
        kernel, bias = (
            np.concatenate([read_tensor(f"{name}.{part}") for name in names]) for part in ("weight", "bias")
        )
        return {"kernel": np.ascontiguousarray(kernel.T), "bias": bias}

    def convert_layer_norm(name: str) -> dict[str, np.ndarray]:
        return {
            "scale": read_tensor(f"{name}.LayerNorm.weight"),
            "bias": read_tensor(f"{name}.LayerNorm.bias"),
        }

    def convert_encoder_layer(name: str) -> dict[str, Any]:
        return {
            "attention_input": convert_dense(
                *(f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
            ),
            "attention_output": convert_dense(f"{name}.attention.output.dense"),
            "attention_norm": convert_layer_norm(f"{name}.attention.output"),
            "feed_forward_input": convert_dense(f"{name}.intermediate.dense"),
            "feed_forward_output": convert_dense(f"{name}.output.dense"),
            "feed_forward_norm": convert_layer_norm(f"{name}.output"),
        }

    embedding_names = {"words": "word", "positions": "position", "segments": "token_type"}
    return {
        **{
            name: {"table": read_tensor(f"embeddings.{source_name}_embeddings.weight")}
            for name, source_name in embedding_names.items()
        },
        **{f"layer_{index}": convert_encoder_layer(f"encoder.layer.{index}") for index in range(layer_count)},
        "embedding_norm": convert_layer_norm("embeddings"),
        "pooler": convert_dense("pooler.dense"),
    }
