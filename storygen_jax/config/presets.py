"""Base configs for the files in configs/: each model family at the sizes tiny, small and paper."""

from typing import Any

from ml_collections import ConfigDict

from storygen_jax.config.loading import CONFIG_SIZES, override_settings, to_config
from storygen_jax.config.model_schema import (
    BertSettings,
    CausalSettings,
    ConvolutionalSettings,
    IncrementalSettings,
    LstmSettings,
    RecurrentSettings,
)
from storygen_jax.config.schema import DataSettings, DecodeSettings, LossSettings, Settings, TrainSettings
from storygen_jax.errors import require

ITF_EXPONENT = 0.4
LOGGED_SAMPLE_COUNT = 3

# At the paper's size, outlines are extracted as in the paper even if the data has an outline column.
_PAPER_STORY_DATA = DataSettings(use_outline_column=False)
_TINY_OVERRIDES = {
    "data.use_outline_column": True,
    "train.batch_size": 16,
    "train.buckets": 1,
    "train.steps": 120,
    "train.quick_compile": True,
    "train.epochs": 0,
    "train.learning_rate": 5e-3,
    "train.schedule": "linear",
    "train.warmup": 10,
    "train.validate_every": 60,
    "train.patience": 0,
}
_SMALL_OVERRIDES = {
    "data.use_outline_column": True,
    "data.vocabulary_size": 6000,
    "train.batch_size": 64,
    "train.buckets": 3,
    "train.learning_rate": 3e-3,
    "train.schedule": "linear",
    "train.warmup": 100,
    "train.validate_every": 500,
    "train.validation_stories": 1024,
}
_SMALL_STORY_OVERRIDES = {"train.steps": 1500, "train.batch_size": 48, "joint.length_factor": 0.1}


def make_writerforcing_config(size: str) -> ConfigDict:
    """Returns the attentional GRU config of Gupta et al. 2019, section 5.3, without keyphrases or ITF."""
    paper = Settings(
        task="ending",
        data=DataSettings(vocabulary_size=15_000, split_contractions=False),
        model=RecurrentSettings(),
        loss=LossSettings(average="story"),
        train=TrainSettings(batch_size=128, clip_norm=5.0),
        decode=DecodeSettings(beam_size=1, damp_repeats=True),
    )
    tiny = {"model.embedding": 32, "model.width": 64}
    small = {"model.embedding": 128, "model.width": 128, "train.steps": 2500}
    return _make_sized_config(paper, size, tiny, small)


def make_incremental_config(size: str) -> ConfigDict:
    """Returns the config of Guan et al. 2019, with WriterForcing's vocabulary and training settings."""
    paper = Settings(
        task="ending",
        data=DataSettings(
            vocabulary_size=15_000, split_contractions=False, mark_sentences=True, graph="file"
        ),
        model=IncrementalSettings(),
        loss=LossSettings(prompt_weight=1.0),
        train=TrainSettings(batch_size=128, clip_norm=5.0),
        decode=DecodeSettings(beam_size=1, damp_repeats=True),
    )
    tiny = {"model.embedding": 32, "model.width": 64, "model.layers": 1, "data.graph": "sample"}
    small = {"model.embedding": 128, "model.width": 128, "train.steps": 2500}
    return _make_sized_config(paper, size, tiny, small)


def make_bert_config(size: str) -> ConfigDict:
    """Returns the judge config: BERT-base, a two-layer BERT (small), or random weights (tiny, offline)."""
    paper = Settings(
        task="ending",
        recipe="judge",
        model=BertSettings(pretrained="google-bert/bert-base-uncased"),
        train=TrainSettings(
            batch_size=16,
            buckets=3,
            steps=0,
            epochs=3,
            learning_rate=3e-5,
            schedule="linear",
            warmup=32,
            adam_epsilon=1e-6,
            weight_decay=0.01,
            clip_norm=1.0,
        ),
    )
    tiny = {"model.width": 32, "model.heads": 2, "model.feed_forward": 64, "model.layers": 1}
    small = {"model.pretrained": "google/bert_uncased_L-2_H-128_A-2", "train.learning_rate": 3e-4}
    return _make_sized_config(
        paper,
        size,
        {**tiny, "model.pretrained": "", "data.negatives": "random"},
        {**small, "train.batch_size": 16, "train.epochs": 6, "train.validate_every": 0},
    )


def make_explainable_plots_config(size: str) -> ConfigDict:
    """Returns the Transformer config of Chen et al. 2019, section 4.2.

    Settings that the paper does not specify use THUMT's defaults.
    """
    paper = Settings(
        data=_PAPER_STORY_DATA,
        loss=LossSettings(label_smoothing=0.1),
        train=TrainSettings(
            batch_size=80, schedule="inverse_sqrt", warmup=4000, adam_beta2=0.98, adam_epsilon=1e-9
        ),
    )
    shallow = {"model.encoder_layers": 1, "model.story_encoder_layers": 1, "model.tie_embeddings": True}
    tiny = {
        **shallow,
        "model.width": 48,
        "model.heads": 2,
        "model.feed_forward": 96,
        "model.decoder_layers": 1,
    }
    small = {
        **shallow,
        **{"model.width": 128, "model.heads": 4, "model.feed_forward": 384, "model.decoder_layers": 2},
        **_SMALL_STORY_OVERRIDES,
    }
    return _make_sized_config(paper, size, {**tiny, "joint.length_factor": 0.25}, small)


def make_lstm_config(size: str) -> ConfigDict:
    """Returns the attentional LSTM config of PLANNED and SKELETON (Chen et al. 2019, section 4.2)."""
    paper = Settings(
        data=_PAPER_STORY_DATA, model=LstmSettings(), train=TrainSettings(batch_size=80, clip_norm=2.0)
    )
    tiny = {"model.embedding": 32, "model.width": 64, "joint.length_factor": 0.25}
    small = {"model.embedding": 128, "model.width": 128, **_SMALL_STORY_OVERRIDES}
    return _make_sized_config(paper, size, tiny, small)


def make_convolutional_config(size: str) -> ConfigDict:
    """Returns the config of Fan et al. 2018, with the dimensions of Chen et al. 2019, section 4.2."""
    paper = Settings(
        model=ConvolutionalSettings(),
        train=TrainSettings(batch_size=80, learning_rate=5e-4, warmup=500, clip_norm=1.0),
    )
    tiny = {"model.width": 48, "model.heads": 2, "model.encoder_layers": 1, "model.decoder_layers": 1}
    small = {
        "model.width": 128,
        "model.encoder_layers": 1,
        "model.decoder_layers": 2,
        **_SMALL_STORY_OVERRIDES,
    }
    return _make_sized_config(paper, size, tiny, small)


def make_causal_config(size: str) -> ConfigDict:
    """Returns the config of a decoder-only Transformer over subwords, trained with Muon."""
    paper = Settings(
        data=DataSettings("subword", 4096, split_contractions=False, mark_sentences=True),
        model=CausalSettings(),
        train=TrainSettings(
            batch_size=0,
            buckets=6,
            steps=0,
            epochs=8,
            optimizer="muon",
            learning_rate=4e-3,
            schedule="linear",
            warmup=100,
            adam_beta2=0.98,
            weight_decay=0.3,
            clip_norm=1.0,
            validation_stories=2048,
        ),
    )
    tiny = {"data.vocabulary_size": 1024, "model.width": 48, "model.heads": 2, "model.feed_forward": 96}
    small = {"data.vocabulary_size": 4096, "model.width": 128, "model.heads": 2, "model.feed_forward": 384}
    return _make_sized_config(
        paper, size, {**tiny, "model.layers": 2}, {**small, "model.layers": 3, "train.steps": 1000}
    )


def make_cased_causal_config(size: str) -> ConfigDict:
    """Returns `make_causal_config` for cased text. At size paper the network has 25M parameters."""
    config = make_causal_config(size)
    config.data.cased = True
    config.model.dropout = 0.05
    config.train.weight_decay = 0.1
    if size == "paper":
        config.data.vocabulary_size = 8192
        config.model.update(width=512, heads=8, key_heads=2, feed_forward=1280, layers=8)
        config.train.learning_rate = 3e-3
    return config


def make_pretrained_config(size: str) -> ConfigDict:
    """Returns the config of LoRA adapters on SmolLM2-135M. Size tiny uses random weights and is offline."""
    paper = Settings(
        data=_make_cased_data_settings(1024),
        model=CausalSettings(pretrained="HuggingFaceTB/SmolLM2-135M", adapter_rank=8, dropout=0.0),
        train=TrainSettings(
            batch_size=16,
            buckets=3,
            steps=0,
            epochs=2,
            learning_rate=2e-3,
            schedule="linear",
            warmup=50,
            adam_beta2=0.98,
            clip_norm=1.0,
            validate_every=1000,
            validation_stories=512,
        ),
        decode=DecodeSettings(
            beam_size=3, length_penalty=0.0, stop_penalty=1.0, reuse_penalty=0.5, guidance=1.5
        ),
    )
    tiny = {"model.pretrained": "", "model.width": 48, "model.heads": 2, "model.feed_forward": 96}
    small = {
        "train.steps": 600,
        "train.batch_size": 8,
        "train.buckets": 4,
        "train.learning_rate": 2e-3,
        "train.warmup": 30,
        "train.validate_every": 300,
        "train.validation_stories": 64,
    }
    return _make_sized_config(paper, size, {**tiny, "model.layers": 1}, small)


def enable_multitask_recipe(config: ConfigDict, sample_count: int) -> None:
    """Makes a causal `config` train all roles, and select each story from `sample_count` samples."""
    config.recipe = "multitask"
    config.data.outline = "none"
    config.train.buckets = min(config.train.buckets, 3)
    config.plan.update(method="sample", samples=4, temperature=0.8, top_k=40)
    config.decode = ConfigDict(vars(DecodeSettings()))
    config.decode.update(method="sample", samples=sample_count, temperature=0.7, top_k=40, rerank=True)
    # Decoding-time variants of WriterForcing's losses. Both favour context words, which increases copying.
    config.ending.update(surprise=0.1, guidance=1.0, copy_penalty=1.0)
    config.ending.update(length_penalty=0.0, stop_penalty=1.5, reuse_penalty=1.0)


def _make_cased_data_settings(vocabulary_size: int) -> DataSettings:
    return DataSettings("subword", vocabulary_size, split_contractions=False, mark_sentences=True, cased=True)


def _make_sized_config(paper: Settings, size: str, tiny: dict[str, Any], small: dict[str, Any]) -> ConfigDict:
    """Returns the `paper` settings as a config, with the overrides for `size` applied."""
    require(size in CONFIG_SIZES, f"unknown size {size!r}; choose from {', '.join(CONFIG_SIZES)}")
    overrides = {"tiny": {**_TINY_OVERRIDES, **tiny}, "small": {**_SMALL_OVERRIDES, **small}, "paper": {}}[
        size
    ]
    # Compiling a search would be a large part of a tiny run, and a judge generates no text.
    logs_samples = size != "tiny" and paper.recipe != "judge"
    return to_config(
        override_settings(paper, overrides | {"train.log_samples": LOGGED_SAMPLE_COUNT * logs_samples})
    )
