"""Maps between words and token ids: whole words as in the papers, learned subwords, or pretrained tokens."""

import base64
import functools
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import sentencepiece

from storygen_jax.config.schema import DataSettings
from storygen_jax.errors import StorygenError, require
from storygen_jax.text.tokenization import normalize_text
from storygen_jax.tokens import BOS, EOS, PAD, RESERVED_TOKEN_COUNT, SEP, UNK

RESERVED_TOKEN_NAMES = ("<pad>", "<s>", "</s>", "<unk>", "<sep>")
_CLOSING_PUNCTUATION = r"[.,!?;:]"
"""Punctuation that follows a word without a space."""


class Vocabulary(Protocol):
    """A set of `size` tokens, of which the first `RESERVED_TOKEN_COUNT` are reserved.

    `newline_id` is the token of a line break, if there is one.
    """

    size: int
    newline_id: int | None = None

    def encode(self, word: str) -> list[int]:
        """Returns the token ids of `word`."""

    def decode(self, token_ids: Sequence[int]) -> list[str]:
        """Returns the words of `token_ids`, ignoring reserved tokens."""

    def get_token_name(self, token: int) -> str:
        """Returns a display string for `token`."""

    def get_word_start_mask(self) -> np.ndarray:
        """Returns which tokens start a word, shape [V]."""

    def get_layout_token_mask(self) -> np.ndarray:
        """Returns which tokens duplicate the function of EOS or SEP and are never generated, shape [V]."""
        return np.zeros(self.size, bool)

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON object that `load_vocabulary` reads."""


class WordVocabulary(Vocabulary):
    """One token for each of `words`; any other word is UNK."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.size = RESERVED_TOKEN_COUNT + len(words)
        self._ids = {word: index for index, word in enumerate(words, RESERVED_TOKEN_COUNT)}

    def encode(self, word: str) -> list[int]:
        return [self._ids.get(word, UNK)]

    def decode(self, token_ids: Sequence[int]) -> list[str]:
        return [self.get_token_name(token) for token in token_ids if token >= RESERVED_TOKEN_COUNT]

    def get_token_name(self, token: int) -> str:
        is_reserved = token < RESERVED_TOKEN_COUNT
        return RESERVED_TOKEN_NAMES[token] if is_reserved else self.words[token - RESERVED_TOKEN_COUNT]

    def get_word_start_mask(self) -> np.ndarray:
        return np.arange(self.size) >= RESERVED_TOKEN_COUNT

    def to_json(self) -> dict[str, Any]:
        return {"words": self.words}


class SubwordVocabulary(Vocabulary):
    """A serialized SentencePiece BPE `model`. Tokens never cross words, and fall back to bytes."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self._processor.vocab_size()
        self.newline_id = self._processor.piece_to_id("<0x0A>")

    def encode(self, word: str) -> list[int]:
        return self._processor.encode(word)

    def decode(self, token_ids: Sequence[int]) -> list[str]:
        text = self._processor.decode([int(token) for token in token_ids if token >= RESERVED_TOKEN_COUNT])
        return normalize_text(text.replace("\N{REPLACEMENT CHARACTER}", "")).split()

    def get_token_name(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def get_word_start_mask(self) -> np.ndarray:
        return np.array([self.get_token_name(token).startswith("▁") for token in range(self.size)])

    def to_json(self) -> dict[str, Any]:
        return {"sentencepiece": base64.b64encode(self._model).decode()}


class HuggingFaceTokenizer:
    """Wraps a `tokenizers.Tokenizer`, hiding the API differences between versions 0.2x and 1.x.

    Special tokens are never added, and their names in a text are encoded as ordinary text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._options: dict[str, bool] = {"add_special_tokens": False}
        if hasattr(tokenizer, "compile"):
            self.backend = tokenizer.compile()
            self._options["encode_special_tokens"] = True
        else:
            self.backend = tokenizer
            tokenizer.encode_special_tokens = True

    def encode(self, text: str) -> list[int]:
        """Returns the tokenizer's own ids for `text`."""
        return list(self.backend.encode(text, **self._options).ids)


class PretrainedVocabulary(Vocabulary):
    """The tokens of a pretrained model. Each lower-case word is encoded as it would be in running text.

    Args:
        tokenizer_json: Contents of a Hugging Face tokenizer.json.
        names: Words to encode with their capitals: a pretrained model has one token for "Sarah", but
            several for "sarah".
    """

    def __init__(self, tokenizer_json: str, names: Iterable[str] = ()) -> None:
        import tokenizers

        self.tokenizer_json = tokenizer_json
        self._names = {name.lower(): name for name in names}
        try:
            self._tokenizer = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(tokenizer_json))
        except Exception as error:  # tokenizers 0.2x raises the base class.
            raise StorygenError(f"the pretrained model's tokenizer.json is damaged: {error}") from None
        self.size = RESERVED_TOKEN_COUNT + self._tokenizer.backend.get_vocab_size()
        self._prefix_ids = self._tokenizer.encode("a")
        self.newline_id = next(reversed(self.encode_continuation("\n")), None)

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of `text` after a word, because tokenizers differ at the start of a text."""
        token_ids = self._tokenizer.encode(f"a{text}")[len(self._prefix_ids) :]
        return [RESERVED_TOKEN_COUNT + token for token in token_ids]

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """Inverts `encode_continuation`, ignoring the reserved and special tokens in `token_ids`."""
        base_ids = [int(token) - RESERVED_TOKEN_COUNT for token in token_ids if token >= RESERVED_TOKEN_COUNT]
        text = self._tokenizer.backend.decode(self._prefix_ids + base_ids, skip_special_tokens=True)
        return text.lstrip()[1:]

    def encode(self, word: str) -> list[int]:
        stem, apostrophe, clitic = word.partition("'")
        spelling = self._names.get(word) or self._names.get(stem, stem) + apostrophe + clitic
        return self.encode_continuation(word if re.fullmatch(_CLOSING_PUNCTUATION, word) else f" {spelling}")

    def with_names(self, names: Iterable[str]) -> "PretrainedVocabulary":
        """Returns a copy that encodes `names` with their capitals."""
        return PretrainedVocabulary(self.tokenizer_json, names)

    def decode(self, token_ids: Sequence[int]) -> list[str]:
        text = self.decode_continuation(token_ids).replace("\N{REPLACEMENT CHARACTER}", "")
        return normalize_text(re.sub(_CLOSING_PUNCTUATION, r" \g<0> ", text)).lower().split()

    def get_token_name(self, token: int) -> str:
        if token < RESERVED_TOKEN_COUNT:
            return RESERVED_TOKEN_NAMES[token]
        return str(self._tokenizer.backend.id_to_token(token - RESERVED_TOKEN_COUNT))

    def get_word_start_mask(self) -> np.ndarray:
        word_start = re.compile(rf"\s|{_CLOSING_PUNCTUATION}")
        return np.array([bool(word_start.match(text)) for text in self.token_texts])

    def get_layout_token_mask(self) -> np.ndarray:
        mask_V = np.array([not text or "\n" in text for text in self.token_texts])
        mask_V[:RESERVED_TOKEN_COUNT] = False
        return mask_V

    def to_json(self) -> dict[str, Any]:
        compressed = base64.b64encode(zlib.compress(self.tokenizer_json.encode(), 9)).decode()
        return {"tokenizer": compressed, "names": " ".join(sorted(self._names.values()))}

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """The text of each token; empty for reserved and special tokens."""
        return [self.decode_continuation([token]) for token in range(self.size)]


def load_vocabulary(data: Mapping[str, Any]) -> Vocabulary:
    """Returns the vocabulary whose `to_json` gave `data`."""
    if "words" in data:
        return WordVocabulary(data["words"])
    if "tokenizer" in data:
        tokenizer_json = zlib.decompress(base64.b64decode(data["tokenizer"])).decode()
        return PretrainedVocabulary(tokenizer_json, data.get("names", "").split())
    return SubwordVocabulary(base64.b64decode(data["sentencepiece"]))


def learn_vocabulary(word_counts: Counter[str], settings: DataSettings) -> Vocabulary:
    """Learns a vocabulary from `word_counts`, with the type and maximum size that `settings` gives."""
    ranked_words = sorted(word_counts, key=lambda word: (-word_counts[word], word))
    if settings.vocabulary == "word":
        frequent_words = [word for word in ranked_words if word_counts[word] >= settings.min_count]
        return WordVocabulary(frequent_words[: settings.vocabulary_size - RESERVED_TOKEN_COUNT])
    min_size = RESERVED_TOKEN_COUNT + 256 + len(set("".join(ranked_words))) + 1
    require(
        settings.vocabulary_size >= min_size,
        f"data.vocabulary_size must be at least {min_size} for the characters of this corpus, "
        f"got {settings.vocabulary_size}",
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(word for word in ranked_words for _ in range(word_counts[word])),
        model_writer=model,
        model_type="bpe",
        vocab_size=settings.vocabulary_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        split_by_unicode_script=settings.cased,
        pad_id=PAD,
        bos_id=BOS,
        eos_id=EOS,
        unk_id=UNK,
        control_symbols=[RESERVED_TOKEN_NAMES[SEP]],
        num_threads=1,
        minloglevel=2,
    )
    return SubwordVocabulary(model.getvalue())
