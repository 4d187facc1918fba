"""Tests the judge on a small random BERT in Hugging Face format."""

import csv
import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from fixtures import STORIES, compute_softmax, write_stories

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.config.model_schema import BertSettings
from storygen_jax.config.schema import DataSettings
from storygen_jax.data.pairs import PairEncoder, read_choices
from storygen_jax.data.prepare import DataFiles
from storygen_jax.networks.bert import Bert
from storygen_jax.pretrained.bert import load_bert
from storygen_jax.runs.metrics_log import read_metrics

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cat", "##s", "cafe", "good", "bad", ".", "[", "]", "sep"]
BERT_DIMENSIONS = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
}


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base") / "little-bert"
    rng = np.random.default_rng(0)
    linear_shapes = {"pooler.dense": (8, 8)}
    shapes = {
        f"embeddings.{n}_embeddings.weight": (s, 8)
        for n, s in (("word", 13), ("position", 40), ("token_type", 2))
    }
    norm_names = ["embeddings"]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        linear_shapes |= {
            f"{layer}.attention.{n}": (8, 8) for n in ("self.query", "self.key", "self.value", "output.dense")
        }
        linear_shapes |= {f"{layer}.intermediate.dense": (12, 8), f"{layer}.output.dense": (8, 12)}
        norm_names += [f"{layer}.attention.output", f"{layer}.output"]
    for name, shape in linear_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {f"{name}.LayerNorm.{part}": (8,) for name in norm_names for part in ("gamma", "beta")}
    directory.mkdir()
    tensors = {f"bert.{n}": rng.normal("gamma" in n, 0.3, shape).astype("f4") for n, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    config = {"model_type": "bert", "hidden_act": "gelu", "max_position_embeddings": 40, **BERT_DIMENSIONS}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    return directory


@pytest.fixture(scope="module")
def cloze_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cloze") / "cloze.csv"
    header = [f"InputSentence{n}" for n in "1234"] + [f"RandomFifthSentenceQuiz{n}" for n in "12"]
    rows = [
        [f"Cat {i}.", "Cats.", "Cat.", "Cafe.", *["Good.", "Bad."][:: (-1) ** i], 1 + i % 2]
        for i in range(20)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*header, "AnswerRightEnding"], *rows])
    return path


@pytest.fixture(scope="module")
def judge_run(base_directory, cloze_path, tmp_path_factory):
    overrides = {
        "model.pretrained": base_directory,
        "train.learning_rate": 0.02,
        "train.epochs": 20,
        "train.patience": 0,
    }
    overrides |= {"train.validate_every": 40, "train.buckets": 1, "mesh.devices": 1}
    return sg.train("judge", tmp_path_factory.mktemp("judge") / "run", cloze_path, overrides=overrides)


def test_pair_encoder_emits_word_pieces_and_treats_special_tokens_as_text():
    encoder = PairEncoder(PIECES, 12)
    assert encoder("Cats. CAFÉ", "[SEP] <unk> dog") == [2, 4, 5, 9, 6, 3, 10, 12, 11, 1, 3]
    with pytest.raises(sg.StorygenError, match="13 word pieces; the judge's limit is 12"):
        encoder("cat " * 9, "good")


@pytest.mark.parametrize(
    ("filenames", "is_cased"),
    [
        (["vocab.txt"], True),
        (["tokenizer.json"], True),
        (["tokenizer.json", "tokenizer_config.json"], False),
    ],
)
def test_bert_keeps_case_unless_its_tokenizer_lowercases(base_directory, tmp_path, filenames, is_cased):
    pieces = [*PIECES[:-1], "Cat"]
    vocabulary = {piece: pieces.index(piece) for piece in sorted(pieces)}
    contents = {
        "vocab.txt": "\n".join(pieces),
        "tokenizer.json": json.dumps({"normalizer": {"lowercase": False}, "model": {"vocab": vocabulary}}),
        "tokenizer_config.json": json.dumps({"do_lower_case": True}),
    }
    directory = shutil.copytree(base_directory, tmp_path / "bert", ignore=shutil.ignore_patterns("vocab.txt"))
    for filename in filenames:
        (directory / filename).write_text(contents[filename])
    settings, loaded_pieces, _ = load_bert(BertSettings(pretrained=str(directory)))
    assert (settings.cased, loaded_pieces) == (is_cased, pieces)
    assert PairEncoder(pieces, 12, settings.cased)("Cat", "cat") == [2, 12 if is_cased else 4, 3, 4, 3]


def test_logits_match_numpy_bert(base_directory):
    tensors = {
        name.removeprefix("bert."): tensor
        for name, tensor in safetensors.numpy.load_file(base_directory / "model.safetensors").items()
    }
    tokens = [2, 4, 5, 3, 7, 3]

    def apply_linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def apply_layer_norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * tensors[f"{name}.LayerNorm.gamma"] + tensors[f"{name}.LayerNorm.beta"]

    embedding_ids = {"word": tokens, "position": list(range(6)), "token_type": [0, 0, 0, 0, 1, 1]}
    x = apply_layer_norm(
        "embeddings",
        sum(tensors[f"embeddings.{name}_embeddings.weight"][ids] for name, ids in embedding_ids.items()),
    )
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            np.split(apply_linear(f"{layer}.attention.self.{n}", x), 2, 1) for n in ("query", "key", "value")
        )
        attention_output = np.hstack([compute_softmax(q[h] @ k[h].T / 2) @ v[h] for h in range(2)])
        x = apply_layer_norm(
            f"{layer}.attention.output", x + apply_linear(f"{layer}.attention.output.dense", attention_output)
        )
        hidden = apply_linear(f"{layer}.intermediate.dense", x)
        hidden *= (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2
        x = apply_layer_norm(f"{layer}.output", x + apply_linear(f"{layer}.output.dense", hidden))

    network = Bert(
        13, jnp.float32, BertSettings(width=8, heads=2, feed_forward=12, layers=2, positions=40), 3
    )
    params = load_bert(BertSettings(pretrained=str(base_directory)))[2]
    params |= {"head": {"kernel": np.ones((8, 1)), "bias": np.zeros(1)}}
    logits = jax.jit(network.apply)({"params": params}, np.array([[*tokens, 0, 0]]))
    assert logits[0] == pytest.approx(np.tanh(apply_linear("pooler.dense", x[0])).sum(), abs=1e-5)


def test_exported_judge_classifies_cloze_endings_without_base_path(
    judge_run, base_directory, cloze_path, tmp_path, capsys
):
    assert str(base_directory.parent) not in (judge_run / "run.json").read_text()
    export = sg.export(judge_run, tmp_path / "export")
    assert main(["judge", "--model", str(export), "--data", str(cloze_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {row["reason"] for row in result.pop("skipped")} == {"is a training item of the judge"}
    assert result == {"accuracy": 100, "margin": 0, "count": 2, "skipped_count": 18, "notes": []}


def test_tie_counts_as_half_a_win(judge_run, tmp_path, capsys):
    files = {"sources": ["Cat."] * 4, "outputs": ["Good.", "Good.", "good .", "Bad."]}
    files["baseline"] = ["Bad.", "Bad.", "Good.", "Good."]
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    assert (
        main(
            ["judge", "--model", str(judge_run), "--json", *(f"--{name}={tmp_path / name}" for name in files)]
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("win_rate", "wins", "ties", "losses")] == [62.5, 2, 1, 1]


def test_random_negatives_are_endings_of_other_stories(tmp_path):
    path = write_stories(tmp_path / "stories.csv")
    splits = read_choices(DataFiles([path], [path]), DataSettings(negatives="random"))
    for story in splits.train + splits.validation:
        assert story.sentences[-1] in {other[-1] for other in STORIES} - {story.sentences[-2]}


def test_best_checkpoint_is_selected_by_win_rate(judge_run, tmp_path):
    stories = write_stories(tmp_path / "stories.csv")
    overrides = {"train.steps": 4, "train.validate_every": 2}
    run = sg.train(
        "seq2seq:tiny", tmp_path / "run", stories, validation=stories, overrides=overrides, judge=judge_run
    )
    model = sg.load(run)
    contexts = [" ".join(story[1:-1]) for story in STORIES]
    endings = [ending.text for ending in model.end(contexts)]
    rate = sg.Judge(judge_run).win_rate(contexts, endings, [story[-1] for story in STORIES])["win_rate"]
    assert rate == max(record["win_rate"] for record in read_metrics(run) if "win_rate" in record)


def test_loading_judge_as_generator_or_invalid_base_model_is_rejected(
    judge_run, base_directory, cloze_path, tmp_path
):
    with pytest.raises(sg.StorygenError, match="is a judge and generates no text"):
        sg.load(judge_run)
    base_copy = shutil.copytree(base_directory, tmp_path / "other")
    (base_copy / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(sg.StorygenError, match="model_type gpt2; supported: bert"):
        sg.train("judge", tmp_path / "run", cloze_path, overrides={"model.pretrained": base_copy})
    shutil.copy(base_directory / "config.json", base_copy)
    (base_copy / "vocab.txt").unlink()
    with pytest.raises(sg.StorygenError, match=r"has no vocab\.txt"):
        sg.train("judge", tmp_path / "run", cloze_path, overrides={"model.pretrained": base_copy})
