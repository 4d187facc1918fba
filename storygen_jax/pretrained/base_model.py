"""Locates, verifies and loads the pretrained language model that a run fine-tunes or adapts."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from storygen_jax.common_types import Params, PathLike
from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.config.schema import Settings
from storygen_jax.errors import StorygenError, require
from storygen_jax.layers.adapters import merge_lora_param
from storygen_jax.pretrained.architectures import import_config
from storygen_jax.pretrained.hub import TOKENIZER_FILENAME, PretrainedModel
from storygen_jax.pretrained.tensor_layout import OUTPUT_TABLE_NAME, get_input_table_name, list_param_layouts
from storygen_jax.runs.run import BaseModelIdentity, Run
from storygen_jax.runtime.distributed import shard_tree
from storygen_jax.runtime.sharding import make_state_shardings
from storygen_jax.storage import get_cache_directory, write_text
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import PretrainedVocabulary
from storygen_jax.tokens import EOS, MARKERS, RESERVED_TOKEN_COUNT, SEP


@dataclass(frozen=True)
class BaseModel:
    """A pretrained causal language model.

    Attributes:
        source: The model's files.
        model: The run's model settings, with the pretrained architecture's dimensions.
        identity: What a LoRA run records of the model.
    """

    source: PretrainedModel
    model: CausalSettings
    identity: BaseModelIdentity

    @classmethod
    def from_settings(cls, settings: Settings, directory: PathLike | None = None) -> Self | None:
        """Opens the base model that `settings.model.pretrained` names.

        Args:
            settings: The run's settings.
            directory: Local copy of the base model, used instead of the configured name.

        Returns:
            The base model, or None if the run starts from random parameters.
        """
        model = settings.model
        if not (isinstance(model, CausalSettings) and model.pretrained):
            return None
        require(not directory or Path(directory or "").is_dir(), f"--base {directory} is not a directory")
        name = str(directory or model.pretrained)
        source = PretrainedModel.open(name, model.revision, functools.partial(import_config, model))
        model_settings = import_config(
            dataclasses.replace(model, pretrained=source.label, revision=source.revision), source.config
        )
        base = cls(source, model_settings, BaseModelIdentity(source.label, source.hash_weights()))
        if not source.revision:
            with suppress(OSError):
                write_text(_get_location_cache_path(base.identity), str(source.directory.resolve()))
        return base

    @classmethod
    def from_run(cls, run: Run, directory: PathLike | None = None) -> Self | None:
        """Opens the base model of a LoRA run and verifies its checksum.

        Args:
            run: The run or export.
            directory: Local copy of the base model. Defaults to its last known directory, then to the Hub.

        Returns:
            The base model, or None if the run has no adapters.
        """
        if not (expected := run.metadata.base):
            require(not directory, f"{run.path} has no adapters, so it takes no --base")
            return None
        if not directory and (cache_path := _get_location_cache_path(expected)).exists():
            cached_directory = Path(cache_path.read_text(encoding="utf-8"))
            directory = cached_directory if cached_directory.is_dir() else None
        # A name without an owner came from a local directory, so it must not be requested from the Hub.
        require(
            directory or "/" in expected.name,
            f"{run.path} requires base model {expected.name}; set --base DIRECTORY",
        )
        try:
            base = cls.from_settings(run.settings, directory)
        except StorygenError as error:
            if directory:
                raise
            raise StorygenError(
                f"this model contains adapters for {expected.name}; allow a one-time download, "
                f"or set --base DIRECTORY to a local copy. {error}"
            ) from None
        assert base is not None
        require(
            base.identity.sha256 == expected.sha256,
            f"base model checksum mismatch in {base.source.directory}: {run.path} expects {expected.name}"
            f" with sha256 {expected.sha256[:12]}, got {base.identity.sha256[:12]}; set --base",
        )
        return base

    def make_codec(self, settings: Settings) -> Codec:
        """Returns a codec for `settings.data` with the pretrained tokenizer and no corpus statistics."""
        tokenizer_json = self.source.read_text(TOKENIZER_FILENAME)
        vocabulary = PretrainedVocabulary(tokenizer_json)
        row_count = self.source.config.get("vocab_size")
        if row_count and vocabulary.size - RESERVED_TOKEN_COUNT > row_count:
            # A pad token is often added to the tokenizer without a row in the embedding table.
            tokenizer = json.loads(tokenizer_json)
            added_tokens = [token for token in tokenizer.get("added_tokens", ()) if token["id"] < row_count]
            vocabulary = PretrainedVocabulary(json.dumps(tokenizer | {"added_tokens": added_tokens}))
        counts_V = np.zeros(vocabulary.size, int)
        return Codec(settings.data, vocabulary, Casing(), counts_V, context_length=self.model.context_length)

    def get_special_token_id(self, key: str) -> int:
        """Returns the first ID that config.json lists under `key`, such as "eos_token_id", or 0."""
        return int(np.ravel(self.source.config.get(key) or 0)[0])

    def load_params(
        self,
        codec: Codec,
        adapters: Params | None = None,
        mesh: Mesh | None = None,
        kernel_dtype: DTypeLike = np.float32,
    ) -> Params:
        """Loads the weights as `CausalTransformer` parameters, one at a time, so that none exists twice.

        Args:
            codec: Supplies the vocabulary.
            adapters: LoRA adapters to merge into the weights.
            mesh: Devices to shard the parameters over. By default they stay on the host.
            kernel_dtype: Dtype of the kernels. All other parameters are float32.
        """
        params = {}
        for path, array in self._read_params(codec):
            if adapters:
                array = merge_lora_param(path, array.astype(np.float32, copy=False), adapters)
            array = np.ascontiguousarray(array, kernel_dtype if path[-1] == "kernel" else np.float32)
            params[path] = shard_tree(array, make_state_shardings(mesh, array)) if mesh else array
        return unflatten_dict(params)

    def load_reserved_rows(self, codec: Codec, adapters: Params) -> dict[str, np.ndarray]:
        """Returns the rows that `adapters` change in each table, merged, by the name of the table's layer."""
        return {
            path[0]: merge_lora_param(path, table[:RESERVED_TOKEN_COUNT].astype(np.float32), adapters)
            for path, table in takewhile(lambda item: item[0][-1] == "table", self._read_params(codec))
        }

    def _read_params(self, codec: Codec) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
        """Yields each parameter with its path. The tables come first, when little else is in memory.

        Reserved tokens precede the pretrained vocabulary. Their embeddings and the segment markers are copied
        from BOS, EOS or newline, so before training a sequence resembles a document with one segment or
        sentence per line.
        """
        bos_id, eos_id = map(self.get_special_token_id, ("bos_token_id", "eos_token_id"))
        newline_id = (codec.vocabulary.newline_id or RESERVED_TOKEN_COUNT + eos_id) - RESERVED_TOKEN_COUNT
        token_ids = [
            *({EOS: eos_id, SEP: newline_id}.get(token, bos_id) for token in range(RESERVED_TOKEN_COUNT)),
            *range(codec.vocabulary.size - RESERVED_TOKEN_COUNT),
        ]
        marker_ids = [bos_id if name in ("title", "context") else newline_id for name in MARKERS]
        input_table_name = get_input_table_name(self.model)
        yield ("markers", "table"), self._read_table_rows(input_table_name, marker_ids)
        yield ("embedding", "table"), self._read_table_rows(input_table_name, token_ids)
        if not self.model.tie_embeddings:
            yield ("output", "table"), self._read_table_rows(OUTPUT_TABLE_NAME, token_ids)
        for layout in list_param_layouts(self.model):
            yield layout.path, layout.read_param(self.source)

    def _read_table_rows(self, name: str, token_ids: list[int]) -> np.ndarray:
        table = self.source.read_tensor(name)
        require(
            max(token_ids) < len(table) and table.shape[1:] == (self.model.width,),
            f"{self.source.label} has {name} of shape {table.shape}; its tokenizer and config.json "
            f"require width {self.model.width} and a row for token {max(token_ids)}",
        )
        return table[token_ids]


def _get_location_cache_path(identity: BaseModelIdentity) -> Path:
    """Returns the cache file that records a base model's local directory, since runs store no paths."""
    return get_cache_directory() / "bases" / identity.sha256
