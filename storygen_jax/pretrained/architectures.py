"""The registry of base model architectures: a Hugging Face config.json to `CausalSettings`, and back."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.errors import StorygenError, require

type Config = Mapping[str, Any]
"""The contents of a config.json."""

_LLAMA_KEYS = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "feed_forward": "intermediate_size",
    "layers": "num_hidden_layers",
    "head_width": "head_dim",
    "tie_embeddings": "tie_word_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "context_length": "max_position_embeddings",
}
_GPT2_KEYS = {
    "width": "n_embd",
    "heads": "n_head",
    "feed_forward": "n_inner",
    "layers": "n_layer",
    "tie_embeddings": "tie_word_embeddings",
    "norm_epsilon": "layer_norm_epsilon",
    "context_length": "n_positions",
}
_LLAMA3_ROPE_KEYS = {
    "rotary_factor": "factor",
    "rotary_low_frequency_factor": "low_freq_factor",
    "rotary_high_frequency_factor": "high_freq_factor",
    "rotary_original_length": "original_max_position_embeddings",
}


@dataclass(frozen=True)
class Architecture:
    """How to read the config of one `model_type`.

    Attributes:
        class_name: The transformers class.
        read_fields: Returns the fields of `CausalSettings` that a config determines.
        defaults: The values that transformers assumes for absent keys.
    """

    class_name: str
    read_fields: Callable[[Config], dict[str, Any]]
    defaults: Config


def require_config_values(config: Config, **supported_values: tuple[Any, ...]) -> None:
    """Raises `StorygenError` if `config` sets a key of `supported_values` to a value that is not listed."""
    for key, values in supported_values.items():
        require(
            config.get(key) in (None, *values),
            f"the pretrained model has {key} {config.get(key)}; supported: {', '.join(map(str, values))}",
        )


def _read_gpt2_fields(config: Config) -> dict[str, Any]:
    require_config_values(
        config,
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    fields = {name: config[key] for name, key in _GPT2_KEYS.items()}
    return fields | {
        "key_heads": fields["heads"],
        "feed_forward": fields["feed_forward"] or 4 * fields["width"],
        "norm": "layer",
        "activation": "gelu",
        "position_encoding": "learned",
        **dict.fromkeys(("attention_input_bias", "attention_output_bias", "feed_forward_bias"), True),
    }


def _read_llama_fields(config: Config) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type"))
    require_config_values(
        {**config, **rope, "rope_type": rope_type},
        hidden_act=("silu",),
        rope_type=("default", "linear", "llama3"),
        partial_rotary_factor=(1,),
    )
    fields = {name: config[key] for name, key in _LLAMA_KEYS.items()}
    fields["key_heads"] = fields["key_heads"] or fields["heads"]
    if fields["head_width"] in (None, fields["width"] / fields["heads"]):
        fields["head_width"] = 0
    if config.get("use_sliding_window") and config.get("sliding_window"):
        # Within one window, sliding-window attention equals full attention.
        fields["context_length"] = min(fields["context_length"], config["sliding_window"])
    if rope_type == "llama3":
        fields |= {name: rope[key] for name, key in _LLAMA3_ROPE_KEYS.items()}
    return fields | {
        "rotary_base": float(rope.get("rope_theta") or config.get("rope_theta") or 10_000),
        "rotary_factor": float(rope["factor"]) if rope_type in ("linear", "llama3") else 1.0,
        "attention_input_bias": bool(config.get("attention_bias")),
        "attention_output_bias": bool(config.get("attention_bias")),
        "feed_forward_bias": bool(config.get("mlp_bias")),
    }


_LLAMA_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {"max_position_embeddings": 32_768, "sliding_window": 4096}

ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        _read_gpt2_fields,
        {"n_inner": None, "tie_word_embeddings": True, "layer_norm_epsilon": 1e-5, "n_positions": 1024},
    ),
    "llama": Architecture("LlamaForCausalLM", _read_llama_fields, _LLAMA_DEFAULTS),
    "mistral": Architecture(
        "MistralForCausalLM",
        _read_llama_fields,
        _LLAMA_DEFAULTS
        | {"max_position_embeddings": 131_072, "use_sliding_window": True, "sliding_window": 4096},
    ),
    "qwen2": Architecture(
        "Qwen2ForCausalLM",
        lambda config: (
            _read_llama_fields(config) | {"attention_input_bias": True, "attention_output_bias": False}
        ),
        _QWEN_DEFAULTS,
    ),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        lambda config: _read_llama_fields(config) | {"query_key_norm": True},
        _QWEN_DEFAULTS | {"head_dim": 128},
    ),
}
"""The supported architectures, by `model_type`."""


def import_config(settings: CausalSettings, config: Config) -> CausalSettings:
    """Returns `settings` with the architecture of a pretrained model.

    Args:
        settings: Supplies the fields that are not part of an architecture, such as `dropout`.
        config: Contents of the model's config.json.

    Raises:
        StorygenError: If `config` is incomplete, or uses a feature that `CausalTransformer` lacks.
    """
    require_config_values({"model_type": str(config.get("model_type"))}, model_type=tuple(ARCHITECTURES))
    architecture = ARCHITECTURES[config["model_type"]]
    run_fields = ("pretrained", "revision", "adapter_rank", "dropout", "keyphrases")
    try:
        fields = architecture.read_fields({**architecture.defaults, **config})
        return dataclasses.replace(
            CausalSettings(), **fields, **{name: getattr(settings, name) for name in run_fields}
        )
    except KeyError as error:
        raise StorygenError(f"the pretrained model's config.json has no key {error}") from None
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise StorygenError(f"the pretrained model's config.json has an invalid value: {error}") from None


def export_config(settings: CausalSettings) -> dict[str, Any]:
    """Returns a config.json, without its token fields, that `import_config` maps to `settings`."""
    if settings.position_encoding == "learned":
        model_type = "gpt2"
        config = {key: getattr(settings, name) for name, key in _GPT2_KEYS.items()}
    else:
        is_qwen2 = settings.attention_input_bias and not settings.attention_output_bias
        model_type = "qwen3" if settings.query_key_norm else "qwen2" if is_qwen2 else "llama"
        config = {key: getattr(settings, name) for name, key in _LLAMA_KEYS.items()} | {
            "head_dim": settings.resolved_head_width,
            "attention_bias": settings.attention_output_bias,
            "mlp_bias": settings.feed_forward_bias,
            # transformers 4 and 5 both read these two keys; only 5 reads `rope_parameters`.
            "rope_theta": settings.rotary_base,
            "rope_scaling": _export_rope_scaling(settings),
        }
    return {"model_type": model_type, "architectures": [ARCHITECTURES[model_type].class_name], **config}


def _export_rope_scaling(settings: CausalSettings) -> dict[str, Any] | None:
    if settings.rotary_original_length:
        return {"rope_type": "llama3"} | {
            key: getattr(settings, name) for name, key in _LLAMA3_ROPE_KEYS.items()
        }
    return {"rope_type": "linear", "factor": settings.rotary_factor} if settings.rotary_factor != 1 else None
