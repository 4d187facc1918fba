"""The settings schema, with defaults and valid ranges. docs/configs.md documents every field."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from storygen_jax.config.fields import SettingsSection, make_bounded_field
from storygen_jax.config.model_schema import ModelSettings, TransformerSettings
from storygen_jax.errors import require

Task = Literal["story", "ending"]
"""Title to story (Chen et al. 2019), or context to last sentence (Gupta et al. 2019)."""

MAX_HYPOTHESES = 256
MAX_TOKENS = 4096
MAX_SENTENCES = 128


@dataclass(frozen=True)
class DataSettings(SettingsSection):
    """The `data.*` settings: vocabulary, preprocessing and splits."""

    vocabulary: Literal["word", "subword"] = "word"
    vocabulary_size: int = make_bounded_field(50_000, 16)
    min_count: int = make_bounded_field(1, 1)
    split_contractions: bool = True
    mark_sentences: bool = False
    keyphrases: int = make_bounded_field(5, 0)
    outline: Literal["sumbasic", "storyline", "none"] = "sumbasic"
    graph: Literal["none", "sample", "file"] = "none"
    negatives: Literal["wrong", "random"] = "wrong"
    split_seed: int = make_bounded_field(0, 0)
    train_share: float = make_bounded_field(1.0, 0.001, 1)
    use_outline_column: bool = True
    cased: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.cased or self.vocabulary == "subword", "cased needs vocabulary subword")


@dataclass(frozen=True)
class LossSettings(SettingsSection):
    """The `loss.*` settings: averaging, token weighting and auxiliary losses."""

    average: Literal["token", "story"] = "token"
    label_smoothing: float = make_bounded_field(0.0, 0, 0.9)
    itf_exponent: float = make_bounded_field(0.0, 0, 2)
    coverage_weight: float = make_bounded_field(0.0, 0)
    keyphrase_weight: float = make_bounded_field(0.0, 0, 1)
    keyphrase_rescale: bool = False
    keyphrase_reduction: Literal["mean", "sum"] = "mean"
    prompt_weight: float = make_bounded_field(0.0, 0)


@dataclass(frozen=True)
class JointSettings(SettingsSection):
    """The `joint.*` settings: joint training of planner, generator and summarizer."""

    estimator: Literal["exact", "frozen_summarizer", "autodiff"] = "frozen_summarizer"
    summarizer: Literal["learned", "sumbasic", "none"] = "learned"
    objective: Literal["paper", "variational"] = "paper"
    pretrain: bool = True
    planner_samples: int = make_bounded_field(1, 1, MAX_HYPOTHESES)
    summarizer_samples: int = make_bounded_field(1, 1, MAX_HYPOTHESES)
    extracted_share: float = make_bounded_field(0.0, 0, 1)
    length_factor: float = make_bounded_field(1.0, 0, 1)
    rate_factor: float = make_bounded_field(0.1, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.objective == "paper" or self.summarizer == "learned",
            f"objective variational needs summarizer learned, not {self.summarizer}",
        )
        require(self.pretrain or self.length_factor, "length_factor cannot be 0 when pretrain is false")


@dataclass(frozen=True)
class MultitaskSettings(SettingsSection):
    """The `multitask.*` settings: how often a story yields each kind of example, and how they are packed."""

    passes: int = make_bounded_field(1, 1, 100)
    sequence_length: int = make_bounded_field(256, 16, MAX_TOKENS)
    story_rate: float = make_bounded_field(1.0, 0, 1)
    ending_rate: float = make_bounded_field(0.4, 0, 1)
    infill_rate: float = make_bounded_field(0.3, 0, 1)
    summary_rate: float = make_bounded_field(0.3, 0, 1)
    passage_rate: float = make_bounded_field(1.0, 0, 1)
    prefix_rate: float = make_bounded_field(0.1, 0, 1)
    no_outline_share: float = make_bounded_field(0.15, 0, 1)
    keyword_share: float = make_bounded_field(0.15, 0, 1)
    rename_share: float = make_bounded_field(0.0, 0, 1)


@dataclass(frozen=True)
class TrainSettings(SettingsSection):
    """The `train.*` settings: batching, optimizer, schedule, validation and stopping."""

    batch_size: int = make_bounded_field(64, 0)
    accumulation: int = make_bounded_field(1, 1)
    buckets: int = make_bounded_field(8, 1, 64)
    steps: int = make_bounded_field(100_000, 0)
    epochs: int = make_bounded_field(0, 0)
    minutes: float = make_bounded_field(0.0, 0)
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: float = make_bounded_field(1e-3, 0)
    finetune_factor: float = make_bounded_field(0.3, 0)
    schedule: Literal["constant", "inverse_sqrt", "linear"] = "constant"
    warmup: int = make_bounded_field(0, 0)
    adam_beta2: float = make_bounded_field(0.999, 0, 0.99999)
    adam_epsilon: float = make_bounded_field(1e-8, 1e-30)
    weight_decay: float = make_bounded_field(0.0, 0)
    clip_norm: float = make_bounded_field(0.0, 0)
    weight_average: float = make_bounded_field(0.0, 0, 0.99999)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    quick_compile: bool = False
    log_every: int = make_bounded_field(50, 1)
    validate_every: int = make_bounded_field(0, 0)
    validation_stories: int = make_bounded_field(0, 0)
    validate_at_start: bool = True
    log_samples: int = make_bounded_field(0, 0)
    select_by: Literal["loss", "bleu1", "bleu2", "bleu4", "meteor", "rouge_l"] = "loss"
    selection_stories: int = make_bounded_field(256, 0)
    patience: int = make_bounded_field(3, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps or self.epochs, "steps and epochs cannot both be 0 (unlimited); set one of them")
        require(
            self.schedule != "inverse_sqrt" or self.warmup,
            "warmup must be positive for schedule inverse_sqrt",
        )


@dataclass(frozen=True)
class MeshSettings(SettingsSection):
    """The `mesh.*` settings: device count and parameter sharding."""

    devices: int = make_bounded_field(0, 0)
    shards: int = make_bounded_field(1, 1)


@dataclass(frozen=True)
class DecodeSettings(SettingsSection):
    """The decoding settings: `plan.*` for outlines, and `decode.*` for the run's task.

    A multitask model, whose task is stories, has `ending.*` for endings.
    """

    method: Literal["beam", "sample"] = dataclasses.field(
        default="beam", metadata={"description": "beam or sample; inferred from method-specific options"}
    )
    beam_size: int = make_bounded_field(
        4, 1, MAX_HYPOTHESES, description="number of hypotheses in beam search; 1 is greedy"
    )
    length_penalty: float = make_bounded_field(
        0.6, 0, 10, description="length normalization of beam search; higher favours longer texts"
    )
    samples: int = make_bounded_field(
        1, 1, MAX_HYPOTHESES, description="number of samples from which the output is selected"
    )
    temperature: float = make_bounded_field(
        1.0, 0.01, 100, description="softmax temperature; lower is more deterministic, higher is more diverse"
    )
    top_k: int = make_bounded_field(0, 0, description="sample from the k most probable tokens; 0 for all")
    top_p: float = make_bounded_field(
        1.0, 0.001, 1, description="sample from the most probable tokens with this cumulative probability"
    )
    max_length: int = make_bounded_field(
        0, 0, MAX_TOKENS, description="maximum number of output tokens; 0 for the longest training text"
    )
    sentences: int = make_bounded_field(
        0, 0, MAX_SENTENCES, description="number of sentences per story; 0 to match the training stories"
    )
    block_ngrams: int = make_bounded_field(
        3, 0, 16, description="block repeated n-grams of this length; 0 to disable"
    )
    damp_repeats: bool = dataclasses.field(
        default=False, metadata={"description": "true or false: WriterForcing's penalty on repeated words"}
    )
    guidance: float = make_bounded_field(
        0.0, 0, 20, description="logit bonus for words of the title and outline, or of the keyphrases"
    )
    copy_penalty: float = make_bounded_field(
        0.0, 0, 20, description="penalty on trigrams copied from the title or context"
    )
    reuse_penalty: float = make_bounded_field(
        0.0, 0, 20, description="penalty on a content word, per previous occurrence"
    )
    stop_penalty: float = make_bounded_field(
        0.0, 0, 20, description="penalty on ending a sentence; higher gives longer sentences"
    )
    surprise: float = make_bounded_field(
        0.0, -1, 1, description="word frequency bias, from -1 (common words) to 1 (rare words)"
    )
    rerank: bool = dataclasses.field(
        default=False,
        metadata={
            "description": "true or false: rank stories by how well the summarizer recovers the outline"
        },
    )


@dataclass(frozen=True)
class Settings(SettingsSection):
    """The complete, immutable configuration of a run.

    It validates the constraints across sections. `recipes.registry.get_recipe_spec` validates the recipe's.
    """

    task: Task = "story"
    recipe: str = "single"
    seed: int = make_bounded_field(0, 0)
    data: DataSettings = DataSettings()
    model: ModelSettings = TransformerSettings()
    loss: LossSettings = LossSettings()
    joint: JointSettings = JointSettings()
    multitask: MultitaskSettings = MultitaskSettings()
    train: TrainSettings = TrainSettings()
    mesh: MeshSettings = MeshSettings()
    plan: DecodeSettings = DecodeSettings()
    decode: DecodeSettings = DecodeSettings()
    ending: DecodeSettings = DecodeSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = self.model.kind
        require(
            kind == "recurrent" or not (self.loss.coverage_weight or self.loss.keyphrase_weight),
            "loss.coverage_weight and loss.keyphrase_weight need model.kind recurrent",
        )
        require(
            kind in ("causal", "incremental") or not self.loss.prompt_weight,
            "loss.prompt_weight needs model.kind causal or incremental",
        )
        require(
            self.data.mark_sentences or kind != "incremental",
            "model.kind incremental needs data.mark_sentences",
        )
        require(kind == "incremental" or self.data.graph == "none", "data.graph needs model.kind incremental")
        require(kind == "causal" or not self.data.cased, "data.cased needs model.kind causal")
