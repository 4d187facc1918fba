"""Builds complete base model directories from the checkpoints that transformers saved."""

import json
import shutil
import string
from pathlib import Path

from storygen_jax.api.inputs import resolve_settings
from storygen_jax.pretrained.base_model import BaseModel

REFERENCE_DIRECTORY = Path(__file__).parent / "pretrained" / "references"
ARCHITECTURE_NAMES = ["gpt2", "llama2", "llama3", "mistral", "qwen2", "qwen3"]
PIECES = [
    *["<s>", "</s>", "\n", "▁", *string.ascii_lowercase, *'.,"', "▁a", "A", "я", "▁c", "\x01\x02"],
    *"\x01\x02\x03\x04\x05\x06\x07",
]


def make_tokenizer_definition(added_pieces=()):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added_ids = {"<s>": 0, "</s>": 1} | {
        piece: index for index, piece in enumerate(added_pieces, len(PIECES))
    }
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": piece, **flags} for piece, token in added_ids.items()],
        "model": {
            "type": "BPE",
            "vocab": {piece: index for index, piece in enumerate(PIECES)},
            "merges": [["▁", "a"], ["▁", "c"], ["\x01", "\x02"]],
        },
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
    }


def copy_reference_model(name, directory, **config_overrides):
    """Copies the checkpoint `name` to `directory`, and adds a tokenizer."""
    shutil.copytree(REFERENCE_DIRECTORY / name, directory)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    (directory / "tokenizer.json").write_text(json.dumps(make_tokenizer_definition()))
    return directory


def open_base_model(name, config="pretrained_direct"):
    """Returns the base model `name` and its codec."""
    settings = resolve_settings(config, {"model.pretrained": name})
    base_model = BaseModel.from_settings(settings)
    return base_model, base_model.make_codec(settings)
