"""The `model.*` settings of each network kind. docs/configs.md documents every field."""

from dataclasses import dataclass
from typing import Literal, get_args

from storygen_jax.config.fields import SettingsSection, make_bounded_field
from storygen_jax.errors import require


@dataclass(frozen=True)
class RecurrentSettings(SettingsSection):
    """The `model.*` settings of the attentional GRU (Gupta et al. 2019)."""

    kind: Literal["recurrent"] = "recurrent"
    embedding: int = make_bounded_field(200, 1)
    width: int = make_bounded_field(512, 1)
    layers: int = make_bounded_field(2, 1)
    dropout: float = make_bounded_field(0.1, 0, 0.9)
    keyphrases: Literal["none", "add", "concat"] = "none"


@dataclass(frozen=True)
class TransformerSettings(SettingsSection):
    """The `model.*` settings of the encoder-decoder Transformer (Chen et al. 2019)."""

    kind: Literal["transformer"] = "transformer"
    width: int = make_bounded_field(256, 2)
    heads: int = make_bounded_field(8, 1)
    feed_forward: int = make_bounded_field(1024, 1)
    encoder_layers: int = make_bounded_field(2, 1)
    story_encoder_layers: int = make_bounded_field(6, 1)
    decoder_layers: int = make_bounded_field(6, 1)
    dropout: float = make_bounded_field(0.1, 0, 0.9)
    gate_context: bool = True
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width % (2 * self.heads) == 0,
            f"width must be a multiple of 2 * heads ({2 * self.heads}), not {self.width}",
        )


@dataclass(frozen=True)
class CausalSettings(SettingsSection):
    """The `model.*` settings of the decoder-only Transformer.

    If `pretrained` is set, that model determines the dimensions and the vocabulary.
    """

    kind: Literal["causal"] = "causal"
    pretrained: str = ""
    revision: str = ""
    adapter_rank: int = make_bounded_field(0, 0, 1024)
    width: int = make_bounded_field(256, 2)
    heads: int = make_bounded_field(4, 1)
    key_heads: int = make_bounded_field(1, 1)
    feed_forward: int = make_bounded_field(576, 1)
    layers: int = make_bounded_field(5, 1)
    dropout: float = make_bounded_field(0.1, 0, 0.9)
    tie_embeddings: bool = True
    rotary_base: float = make_bounded_field(10_000.0, 1)
    norm_epsilon: float = make_bounded_field(1e-6, 0, 1)
    keyphrases: Literal["none", "prompt"] = "none"
    head_width: int = make_bounded_field(0, 0)
    norm: Literal["rms", "layer"] = "rms"
    query_key_norm: bool = False
    activation: Literal["swiglu", "gelu"] = "swiglu"
    attention_input_bias: bool = False
    attention_output_bias: bool = False
    feed_forward_bias: bool = False
    position_encoding: Literal["rotary", "learned"] = "rotary"
    context_length: int = make_bounded_field(0, 0)
    rotary_factor: float = make_bounded_field(1.0, 1)
    rotary_original_length: int = make_bounded_field(0, 0)
    rotary_low_frequency_factor: float = make_bounded_field(1.0, 0)
    rotary_high_frequency_factor: float = make_bounded_field(4.0, 0)

    @property
    def resolved_head_width(self) -> int:
        """`head_width`, or `width / heads` if it is 0."""
        return self.head_width or self.width // self.heads

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.head_width or self.width % (2 * self.heads) == 0,
            f"width must be a multiple of 2 * heads ({2 * self.heads}), not {self.width}",
        )
        require(self.head_width % 2 == 0, f"head_width must be even, not {self.head_width}")
        require(self.pretrained or not self.context_length, "context_length needs a pretrained model")
        require(
            self.context_length or self.position_encoding == "rotary",
            "position_encoding learned needs the context_length of a pretrained model",
        )
        require(
            self.rotary_low_frequency_factor < self.rotary_high_frequency_factor,
            "rotary_low_frequency_factor must be less than rotary_high_frequency_factor",
        )
        require(
            self.heads % self.key_heads == 0,
            f"heads must be a multiple of key_heads ({self.key_heads}), not {self.heads}",
        )


@dataclass(frozen=True)
class IncrementalSettings(SettingsSection):
    """The `model.*` settings of the incremental encoder (Guan et al. 2019)."""

    kind: Literal["incremental"] = "incremental"
    embedding: int = make_bounded_field(200, 1)
    width: int = make_bounded_field(512, 1)
    layers: int = make_bounded_field(2, 1)
    dropout: float = make_bounded_field(0.0, 0, 0.9)


@dataclass(frozen=True)
class LstmSettings(SettingsSection):
    """The `model.*` settings of the attentional LSTM."""

    kind: Literal["lstm"] = "lstm"
    embedding: int = make_bounded_field(256, 1)
    width: int = make_bounded_field(256, 1)
    layers: int = make_bounded_field(1, 1)
    dropout: float = make_bounded_field(0.1, 0, 0.9)


@dataclass(frozen=True)
class ConvolutionalSettings(SettingsSection):
    """The `model.*` settings of the convolutional encoder-decoder (Fan et al. 2018)."""

    kind: Literal["convolutional"] = "convolutional"
    width: int = make_bounded_field(256, 1)
    heads: int = make_bounded_field(4, 1)
    encoder_layers: int = make_bounded_field(3, 1)
    decoder_layers: int = make_bounded_field(7, 1)
    dropout: float = make_bounded_field(0.1, 0, 0.9)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width % self.heads == 0,
            f"width must be a multiple of heads ({self.heads}), not {self.width}",
        )


@dataclass(frozen=True)
class BertSettings(SettingsSection):
    """The `model.*` settings of BERT. If `pretrained` is set, that model determines the dimensions."""

    kind: Literal["bert"] = "bert"
    pretrained: str = ""
    revision: str = ""
    cased: bool = False
    width: int = make_bounded_field(768, 1)
    heads: int = make_bounded_field(12, 1)
    feed_forward: int = make_bounded_field(3072, 1)
    layers: int = make_bounded_field(12, 1)
    positions: int = make_bounded_field(512, 8)
    dropout: float = make_bounded_field(0.1, 0, 0.9)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width % self.heads == 0,
            f"width must be a multiple of heads ({self.heads}), not {self.width}",
        )


ModelSettings = (
    RecurrentSettings
    | IncrementalSettings
    | TransformerSettings
    | LstmSettings
    | ConvolutionalSettings
    | CausalSettings
    | BertSettings
)
MODEL_SETTINGS_BY_KIND: dict[str, type[ModelSettings]] = {
    model.kind: model for model in get_args(ModelSettings)
}
