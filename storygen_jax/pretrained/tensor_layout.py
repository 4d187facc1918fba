"""Which tensors of a Hugging Face checkpoint make up each parameter of `CausalTransformer`.

Loading a base model and exporting a trained one read the same layout.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.errors import require
from storygen_jax.pretrained.hub import PretrainedModel

OUTPUT_TABLE_NAME = "lm_head.weight"


class ParamLayout(NamedTuple):
    """One parameter, which is the concatenation of checkpoint tensors along its last axis.

    Attributes:
        path: Keys in the parameter tree.
        output_widths: The size along that axis of each tensor, by name.
        leading_shape: The other axes of the parameter.
        is_transposed: Whether the tensors are stored as [output, input].
    """

    path: tuple[str, ...]
    output_widths: dict[str, int]
    leading_shape: tuple[int, ...] = ()
    is_transposed: bool = False

    def read_param(self, source: PretrainedModel) -> np.ndarray:
        """Returns the parameter from the checkpoint of `source`, in its stored dtype."""
        parts = []
        for name, width in self.output_widths.items():
            tensor = source.read_tensor(name)
            expected_shape = (*self.leading_shape, width)[:: -1 if self.is_transposed else 1]
            require(
                tensor.shape == expected_shape,
                f"{source.label} has {name} of shape {tensor.shape}; config.json implies {expected_shape}",
            )
            parts.append(tensor.T if self.is_transposed else tensor)
        return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

    def split_param(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """Splits the last axis of `array` into one part for each tensor name. Nothing is transposed."""
        offsets = np.cumsum(list(self.output_widths.values()))[:-1]
        return dict(zip(self.output_widths, np.split(array, offsets, axis=-1), strict=True))


def get_input_table_name(settings: CausalSettings) -> str:
    """Returns the checkpoint name of the token embeddings of a model with `settings`."""
    return "transformer.wte.weight" if _has_gpt2_names(settings) else "model.embed_tokens.weight"


def list_param_layouts(settings: CausalSettings) -> list[ParamLayout]:
    """Returns the layout of every parameter of a model with `settings`, except the token tables."""
    width = settings.width
    is_gpt2 = _has_gpt2_names(settings)
    final_norm_name = "transformer.ln_f" if is_gpt2 else "model.norm"
    layouts = list(_make_norm_layouts(settings, ("norm",), final_norm_name, width))
    if is_gpt2:
        layouts.append(
            ParamLayout(("position_table",), {"transformer.wpe.weight": width}, (settings.context_length,))
        )
    for index in range(settings.layers):
        prefix = f"transformer.h.{index}" if is_gpt2 else f"model.layers.{index}"
        layouts += _make_block_layouts(settings, f"blocks_{index}", prefix)
    return layouts


def _has_gpt2_names(settings: CausalSettings) -> bool:
    return settings.position_encoding == "learned"


def _make_norm_layouts(
    settings: CausalSettings, path: tuple[str, ...], name: str, width: int
) -> Iterator[ParamLayout]:
    yield ParamLayout((*path, "scale"), {f"{name}.weight": width})
    if settings.norm == "layer":
        yield ParamLayout((*path, "bias"), {f"{name}.bias": width})


def _make_block_layouts(settings: CausalSettings, block: str, prefix: str) -> Iterator[ParamLayout]:
    width = settings.width
    hidden_width = settings.feed_forward
    query_width = settings.heads * settings.resolved_head_width
    key_width = settings.key_heads * settings.resolved_head_width
    is_gpt2 = _has_gpt2_names(settings)
    if is_gpt2:
        norm_names = ("ln_1", "ln_2")
        module_widths = [
            {"attn.c_attn": 3 * width},
            {"attn.c_proj": width},
            {"mlp.c_fc": hidden_width},
            {"mlp.c_proj": width},
        ]
    else:
        norm_names = ("input_layernorm", "post_attention_layernorm")
        module_widths = [
            {"self_attn.q_proj": query_width, "self_attn.k_proj": key_width, "self_attn.v_proj": key_width},
            {"self_attn.o_proj": width},
            {"mlp.gate_proj": hidden_width, "mlp.up_proj": hidden_width},
            {"mlp.down_proj": width},
        ]
    dense_layers = [
        ("attention_input", width, settings.attention_input_bias),
        ("attention_output", query_width, settings.attention_output_bias),
        ("feed_forward_input", width, settings.feed_forward_bias),
        ("feed_forward_output", hidden_width, settings.feed_forward_bias),
    ]
    for (layer, input_width, has_bias), widths in zip(dense_layers, module_widths, strict=True):
        kernel_widths, bias_widths = (
            {f"{prefix}.{module}.{suffix}": size for module, size in widths.items()}
            for suffix in ("weight", "bias")
        )
        yield ParamLayout((block, layer, "kernel"), kernel_widths, (input_width,), not is_gpt2)
        if has_bias:
            yield ParamLayout((block, layer, "bias"), bias_widths)
    for layer, name in zip(("attention_norm", "feed_forward_norm"), norm_names, strict=True):
        yield from _make_norm_layouts(settings, (block, layer), f"{prefix}.{name}", width)
    if settings.query_key_norm:
        for layer, name in (("query_norm", "q_norm"), ("key_norm", "k_norm")):
            yield from _make_norm_layouts(
                settings, (block, layer), f"{prefix}.self_attn.{name}", settings.resolved_head_width
            )
