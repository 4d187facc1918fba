"""Writes a fine-tuned model in the formats of the transformers and peft libraries."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from storygen_jax.common_types import Params
from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.config.schema import MAX_TOKENS
from storygen_jax.data.examples import COLUMNS
from storygen_jax.errors import require
from storygen_jax.pretrained.architectures import export_config
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.pretrained.export_tokenizer import (
    MARKER_TOKENS,
    SENTENCE_TOKEN,
    ExportTokenizer,
    build_export_tokenizer,
)
from storygen_jax.pretrained.hub import (
    CONFIG_FILENAME,
    TOKENIZER_CONFIG_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
)
from storygen_jax.pretrained.tensor_layout import OUTPUT_TABLE_NAME, get_input_table_name, list_param_layouts
from storygen_jax.runs.run import Run
from storygen_jax.storage import write_text
from storygen_jax.text.vocabulary import PretrainedVocabulary
from storygen_jax.tokens import EOS, RESERVED_TOKEN_COUNT, SEP

_LOADING_CODE = {
    "transformers": "model = AutoModelForCausalLM.from_pretrained(path)",
    "peft": "model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base}), path)",
}


def validate_export_format(run: Run, export_format: str, precision: str) -> None:
    """Raises `StorygenError` unless `run` can be written as `export_format` ("transformers" or "peft")."""
    require(
        isinstance(run.codec.vocabulary, PretrainedVocabulary) and run.settings.data.cased,
        f"format {export_format} needs a run with model.pretrained and data.cased, such as pretrained_story",
    )
    require(precision != "int8", f"format {export_format} needs precision float32 or float16, not int8")
    require(
        run.metadata.base or export_format != "peft",
        f"{run.path} has no LoRA adapters (model.adapter_rank is 0); use format transformers",
    )


def write_transformers_model(
    directory: Path, run: Run, params: Params, base: BaseModel | None, precision: str
) -> None:
    """Writes a model that `AutoModelForCausalLM` loads.

    Args:
        directory: Output directory.
        run: The run or export.
        params: Its network's parameters, which are LoRA adapters if `base` is given.
        base: The base model to merge the adapters into.
        precision: Storage dtype of the weights.
    """
    settings = base.model if base else run.settings.model
    assert isinstance(settings, CausalSettings)
    tokenizer = build_export_tokenizer(run.codec)
    arrays = flatten_dict(base.load_params(run.codec, params) if base else params)
    embedding_table = arrays.pop(("embedding", "table"))
    output_table = arrays.pop(("output", "table"), embedding_table)
    # The tables are untied, because a marker's embedding must not become a logit.
    tensors = {
        get_input_table_name(settings): _replace_rows(
            embedding_table, _get_input_rows(tokenizer, embedding_table, arrays["markers", "table"])
        ),
        OUTPUT_TABLE_NAME: _replace_rows(output_table, _get_output_rows(tokenizer, output_table)),
    }
    for layout in list_param_layouts(settings):
        for name, part in layout.split_param(arrays.pop(layout.path)).items():
            tensors[name] = np.ascontiguousarray(part.T if layout.is_transposed else part, precision)
    config = export_config(settings) | {
        "vocab_size": len(tensors[OUTPUT_TABLE_NAME]),
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.end_id,
        "torch_dtype": precision,
    }
    _write_json(directory / CONFIG_FILENAME, config)
    _write_tokenizer_files(directory, tokenizer, settings.context_length)
    _write_tensors(directory / WEIGHTS_FILENAME, tensors, precision)


def write_peft_adapter(directory: Path, run: Run, adapters: Params, base: BaseModel, precision: str) -> None:
    """Writes a LoRA adapter that `PeftModel` loads on the unmodified base model.

    Args:
        directory: Output directory.
        run: The run or export.
        adapters: Its network's adapters.
        base: Its base model.
        precision: Storage dtype of the weights.
    """
    settings = base.model
    tokenizer = build_export_tokenizer(run.codec, base.get_special_token_id("eos_token_id"))
    arrays = flatten_dict(adapters)
    factors: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for layout in list_param_layouts(settings):
        *layer, kind = layout.path
        if kind == "kernel":
            for name, up in layout.split_param(arrays[*layer, "up"]).items():
                factors[name] = (arrays[*layer, "down"].T, up.T)

    tables = base.load_reserved_rows(run.codec, adapters)
    input_name = get_input_table_name(settings)
    input_rows = _get_input_rows(tokenizer, tables["embedding"], tables["markers"])
    selector, updates = _factorize_row_updates(base.source.read_tensor(input_name), input_rows)
    factors[input_name] = (selector, updates.T)
    base_output_table = base.source.read_tensor(input_name if settings.tie_embeddings else OUTPUT_TABLE_NAME)
    output_rows = _get_output_rows(tokenizer, tables.get("output", tables["embedding"]))
    selector, updates = _factorize_row_updates(base_output_table, output_rows)
    factors[OUTPUT_TABLE_NAME] = (updates, selector.T)

    tensors = {}
    for name, pair in factors.items():
        key_format = "lora_embedding_{}" if name == input_name else "lora_{}.weight"
        for letter, factor in zip("AB", pair, strict=True):
            tensors[f"base_model.model.{name.removesuffix('weight')}{key_format.format(letter)}"] = factor
    table_ranks = {_get_module_name(name): len(factors[name][0]) for name in (input_name, OUTPUT_TABLE_NAME)}
    trained_model = vars(run.settings.model)  # `base` may be a local copy under another name.
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": trained_model["pretrained"],
        "revision": trained_model["revision"] or None,
        "target_modules": sorted(set(map(_get_module_name, factors))),
        "fan_in_fan_out": settings.position_encoding == "learned",
        # peft scales an update by alpha / rank.
        "r": settings.adapter_rank,
        "lora_alpha": settings.adapter_rank,
        "rank_pattern": table_ranks,
        "alpha_pattern": table_ranks,
    }
    _write_json(directory / "adapter_config.json", config)
    _write_tokenizer_files(directory, tokenizer, settings.context_length)
    _write_tensors(directory / "adapter_model.safetensors", tensors, precision)


def format_usage(run: Run, export_format: str, role_columns: Mapping[str, Sequence[str]]) -> str:
    """Returns the Markdown, for a model card, that explains how to load and prompt an export.

    Args:
        run: The run or export.
        export_format: "transformers" or "peft".
        role_columns: The source columns, then the target column, of each role.
    """

    def format_prompt(columns: Sequence[str], texts: Mapping[str, str]) -> str:
        markers = [MARKER_TOKENS[str(COLUMNS[column].marker)] for column in columns]
        segments = [f" {texts[column]}" if column in texts else "" for column in columns[:-1]]
        return "".join(marker + segment for marker, segment in zip(markers, [*segments, ""], strict=True))

    table = "\n".join(
        f"    {name} ({columns[-1]}): {format_prompt(columns, {name: name.upper() for name in columns})}"
        for name, columns in role_columns.items()
    )
    example_texts = {"title": "The lost dog", "context": f"Tom had a cat.{SENTENCE_TOKEN} One day it hid."}
    model = vars(run.settings.model)
    base = repr(model["pretrained"]) + (f", revision={model['revision']!r}" if model["revision"] else "")
    peft_import = "from peft import PeftModel\n" if export_format == "peft" else ""
    merge_warning = ""
    if export_format == "peft" and model["tie_embeddings"]:
        merge_warning = "\nDo not merge this adapter: it updates the base model's tied embeddings separately."
    return f"""The prompt format of each role, with its output in parentheses:

{table}

Each text follows one space, and an empty text has no space. `{SENTENCE_TOKEN}` separates sentences, and a
newline after it starts a paragraph. Quotes are ASCII. Add no BOS token.{merge_warning}

```python
{peft_import}from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

path = "."
tokenizer = AutoTokenizer.from_pretrained(path)
{_LOADING_CODE[export_format].format(base=base)}
inputs = tokenizer({format_prompt(role_columns["generator"], example_texts)!r}, return_tensors="pt")
output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(path))
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
```"""


def _get_module_name(tensor_name: str) -> str:
    return tensor_name.split(".")[-2]


def _get_input_rows(
    tokenizer: ExportTokenizer, table: np.ndarray, marker_table: np.ndarray
) -> dict[int, np.ndarray]:
    """Returns the embeddings that differ from the base model's, by ID. EOS is never an input."""
    return {**dict(zip(tokenizer.marker_ids, marker_table, strict=True)), tokenizer.sentence_id: table[SEP]}


def _get_output_rows(tokenizer: ExportTokenizer, table: np.ndarray) -> dict[int, np.ndarray]:
    return {tokenizer.sentence_id: table[SEP], tokenizer.end_id: table[EOS]}


def _replace_rows(table: np.ndarray, rows: Mapping[int, np.ndarray]) -> np.ndarray:
    """Returns a copy of `table` without its reserved rows, in which `rows` replace those of their IDs."""
    exported_table = np.array(table[RESERVED_TOKEN_COUNT:])
    exported_table[list(rows)] = list(rows.values())
    return exported_table


def _factorize_row_updates(
    base_table: np.ndarray, rows: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns one-hot rows [R, V] and updates [R, D] whose product turns rows of `base_table` into `rows`."""
    token_ids = np.array(list(rows))
    selector = token_ids[:, None] == np.arange(len(base_table))
    return selector, np.stack(list(rows.values())) - base_table[token_ids].astype(np.float32)


def _write_tokenizer_files(directory: Path, tokenizer: ExportTokenizer, context_length: int) -> None:
    write_text(directory / TOKENIZER_FILENAME, json.dumps(tokenizer.definition, ensure_ascii=False))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.end_token,
        "pad_token": tokenizer.end_token,
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context_length,
    }
    _write_json(directory / TOKENIZER_CONFIG_FILENAME, tokenizer_config)
    generation_config = {
        "eos_token_id": tokenizer.end_id,
        "pad_token_id": tokenizer.end_id,
        "max_length": min(context_length, MAX_TOKENS),
        "suppress_tokens": tokenizer.suppressed_ids,
    }
    _write_json(directory / "generation_config.json", generation_config)


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(document, indent=2) + "\n")


def _write_tensors(path: Path, tensors: Mapping[str, np.ndarray], precision: str) -> None:
    contiguous = {name: np.ascontiguousarray(tensor, precision) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
