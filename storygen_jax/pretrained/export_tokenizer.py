"""Adds a model's reserved tokens and segment markers to its base model's tokenizer, for other runtimes.

They replace tokens for control characters, which normalized text never contains. The vocabulary keeps its
size, so an adapter loads on the unmodified base model.
"""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from storygen_jax.errors import require
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import PretrainedVocabulary
from storygen_jax.tokens import MARKERS, RESERVED_TOKEN_COUNT

SENTENCE_TOKEN = "<|sentence|>"
END_TOKEN = "<|end_of_segment|>"
MARKER_TOKENS = {name: f"<|{name}|>" for name in MARKERS}


@dataclass(frozen=True)
class ExportTokenizer:
    """The tokenizer of an export. All IDs are the base model's.

    Attributes:
        definition: Contents of tokenizer.json.
        marker_ids: The ID of each of `MARKERS`.
        sentence_id: The ID of SEP.
        end_id: The ID of EOS.
        end_token: The text of EOS.
        suppressed_ids: Tokens that storygen-jax never generates.
    """

    definition: dict[str, Any]
    marker_ids: list[int]
    sentence_id: int
    end_id: int
    end_token: str
    suppressed_ids: list[int]


def build_export_tokenizer(codec: Codec, end_id: int | None = None) -> ExportTokenizer:
    """Returns the tokenizer for exports of a model with a pretrained vocabulary.

    Args:
        codec: The model's codec.
        end_id: An existing token to use for EOS. By default, `END_TOKEN` is added.
    """
    vocabulary = codec.vocabulary
    assert isinstance(vocabulary, PretrainedVocabulary)
    definition = json.loads(vocabulary.tokenizer_json)
    model = definition["model"]
    names = [*MARKER_TOKENS.values(), SENTENCE_TOKEN, *([END_TOKEN] if end_id is None else [])]
    control_ids = [
        token
        for token, text in enumerate(vocabulary.token_texts[RESERVED_TOKEN_COUNT:])
        if len(text) == 1 and unicodedata.category(text) == "Cc" and not text.isspace()
    ]
    require(
        "merges" in model and len(control_ids) >= len(names),
        f"this export needs a BPE tokenizer with {len(names)} tokens for control characters, "
        f"but the base model's has {len(control_ids)}",
    )
    new_ids = dict(zip(names, control_ids, strict=False))
    replaced_pieces = {piece for piece, token in model["vocab"].items() if token in new_ids.values()}
    model["vocab"] = {
        piece: token for piece, token in model["vocab"].items() if piece not in replaced_pieces
    } | new_ids
    model["merges"] = [
        merge
        for merge in model["merges"]
        if replaced_pieces.isdisjoint(merge.split(" ") if isinstance(merge, str) else merge)
    ]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition["added_tokens"] = [
        *({"id": token, "content": name, **flags} for name, token in new_ids.items()),
        *definition.get("added_tokens", ()),
    ]
    # A marker takes the role of BOS, and every segment already starts with a space.
    definition["post_processor"] = None
    normalizer = definition.get("normalizer") or {}
    if "normalizers" in normalizer:
        normalizer["normalizers"] = [step for step in normalizer["normalizers"] if step["type"] != "Prepend"]

    marker_ids = [new_ids[token] for token in MARKER_TOKENS.values()]
    end_token = END_TOKEN if end_id is None else vocabulary.get_token_name(RESERVED_TOKEN_COUNT + end_id)
    end_id = new_ids[END_TOKEN] if end_id is None else end_id
    layout_ids = np.flatnonzero(codec.token_masks.is_layout_V[RESERVED_TOKEN_COUNT:]).tolist()
    suppressed_ids = sorted({*layout_ids, *marker_ids} - {end_id})
    return ExportTokenizer(definition, marker_ids, new_ids[SENTENCE_TOKEN], end_id, end_token, suppressed_ids)
