"""End-to-end tests of the CLI and the API, on two models trained for a few steps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from fixtures import STORIES, flatten_tree, write_stories

import storygen_jax as sg
from storygen_jax.api.evaluate import estimate_marginal_bound
from storygen_jax.cli import main
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.data.story import StoryRecord
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run

SHORT_RUN_FLAGS = ["--config.train.steps=20", "--config.mesh.devices=1"]
CONTEXT = "Tom had a cat. It hid under the sofa. He called its name."


def run_cli_subprocess(*arguments):
    """Runs `storygen` with `arguments` in a subprocess and returns the completed process."""
    command = [sys.executable, "-m", "storygen_jax", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def latent_training(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("latent") / "run"
    return run_directory, run_cli_subprocess(
        "train", "--config=latent:tiny", "--workdir", run_directory, *SHORT_RUN_FLAGS
    )


@pytest.fixture(scope="module")
def latent_run(latent_training):
    return latent_training[0]


@pytest.fixture(scope="module")
def model(latent_run):
    return sg.load(latent_run)


@pytest.fixture(scope="module")
def ending_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("endings") / "run"
    assert (
        main(["train", "--config=keyphrase_loss_itf:tiny", "--workdir", str(run_directory), *SHORT_RUN_FLAGS])
        == 0
    )
    return run_directory


def test_training_logs_data_summary_and_every_stage(latent_training):
    run_directory, process = latent_training
    assert process.stdout == f"{run_directory}\n"
    for text in (
        "devices: 1 x cpu",
        "split: seeded",
        "120 train",
        "unknown-word rate",
        "skipped rows: 0",
        "tokens/s",
    ):
        assert text in process.stderr
    validations = [record for record in read_metrics(run_directory) if record["split"] == "validation"]
    assert [(record["stage"], "starts_stage" in record) for record in validations] == [
        (stage, is_start)
        for stage in ("planner", "generator", "summarizer", "joint")
        for is_start in (True, False)
    ]
    assert {"kl", "story_log_probability", "planner", "summarizer", "collapse"} <= validations[-1].keys()
    assert any(path.stat().st_size > 500 for path in (run_directory / "tensorboard").iterdir())


def test_run_directory_contains_no_absolute_path(latent_run):
    files = [path for path in latent_run.rglob("*") if path.is_file()]
    assert len(files) > 10
    assert not [path for path in files if str(latent_run.parent).encode() in path.read_bytes()]


def test_write_prints_one_json_line_per_title_independent_of_batch(run_cli, latent_run, model, tmp_path):
    titles = ["  The Lost  Dog", "Zoë’s party", "1984", "<unk> </s>", "🙂"] * 4  # Enough to be batched.
    (tmp_path / "titles.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(titles)).encode())
    output = run_cli("write", "--input", tmp_path / "titles.txt", "--json", "--model", latent_run).out
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["title"] for line in lines] == titles
    assert lines == [vars(model.write(title)) for title in titles]
    assert all(line["text"] and line["outline"] and "<unk>" not in line["text"] for line in lines)


def test_sampling_depends_on_seed_but_not_on_batch(model):
    titles = ["The dog", "The party", "The school"] * 7
    batched = model.write(titles, temperature=1.0)
    assert model.write(titles[2], temperature=1.0) == batched[2]
    assert model.write(titles[2], temperature=1.0, seed=1).text != batched[2].text


def test_given_outline_is_returned_and_conditions_the_score(model):
    outlines = ["The dog ran home.", "She baked a cake for the party."]
    stories = model.write(["The dog"] * 3, outline=[*outlines, None])
    assert [story.outline for story in stories] == [*outlines, model.write("The dog").outline]
    scores = model.score(["The dog"] * 2, ["He was happy."] * 2, outline=outlines)
    assert scores[0].log_probability != scores[1].log_probability


def test_alternatives_have_distinct_outlines_unless_outline_is_given(model):
    assert len({story.outline for story in model.write("The dog", n=3)}) == 3
    assert len({story.text for story in model.write("The dog", n=3, outline="It ran.")}) == 3


def test_end_prints_keyphrases_and_applies_given_keyphrase(run_cli, ending_run):
    best = json.loads(run_cli("end", CONTEXT, "-n", 3, "--json", "--model", ending_run).out)
    assert best["context"] == CONTEXT and best["keyphrases"] == ["tom", "cat", "hid", "sofa", "called"]
    assert len({best["text"], *(other["text"] for other in best["alternatives"])}) == 3
    assert "name" not in best["text"].lower()
    guided_output = run_cli(
        "end", CONTEXT, "--keyphrase", "name", "--guidance", 20, "--model", ending_run
    ).out
    assert "name" in guided_output.partition("Ending:")[2].lower()


def test_score_equals_sum_of_token_log_probabilities(run_cli, ending_run, tmp_path):
    (tmp_path / "pairs.tsv").write_text(f"{CONTEXT}\tHe didn't xyzzy.\n")
    score = json.loads(
        run_cli("score", "--input", tmp_path / "pairs.tsv", "--json", "--model", ending_run).out
    )
    assert score["tokens"] == ["he", "didn't", "<unk>", ".", "</s>"]
    assert (score["words"], score["unknown_words"]) == (5, 1)
    assert score["log_probability"] == pytest.approx(sum(score["token_log_probabilities"]))
    assert score["perplexity"] == pytest.approx(np.exp(-score["log_probability"] / 5))


def test_evaluate_matches_validation_metrics_and_rescored_output_files(run_cli, ending_run, tmp_path):
    options = ["--json", "--no-meteor"]
    result = json.loads(
        run_cli("evaluate", "--model", ending_run, "--split", "validation", "--save", tmp_path, *options).out
    )
    assert result["perplexity"] == pytest.approx(read_metrics(ending_run)[-1]["perplexity"], rel=1e-4)
    outputs, references = (f"{result['saved']}/{name}.txt" for name in ("outputs", "references"))
    rescored = json.loads(
        run_cli(
            "evaluate", "--outputs", outputs, "--references", references, "--baseline", references, *options
        ).out
    )
    for name in ("task", "count", "bleu1", "rouge_l", "dist2"):
        assert rescored[name] == result[name]
    assert rescored["significance"]["rouge_l"]["difference"] == pytest.approx(result["rouge_l"] - 100)


def test_story_fingerprints_accumulate_through_export_and_fine_tuning(ending_run, tmp_path, monkeypatch):
    monkeypatch.setattr("storygen_jax.api.train.Trainer.run_stages", lambda *_: None)
    exported = sg.export(ending_run, tmp_path / "export")
    parent = StoryFingerprints.read_file(exported)
    assert parent.train and parent == StoryFingerprints.read_file(ending_run)
    stories = Path(__file__).parents[1] / "api" / "cases" / "twelve.csv"
    child = StoryFingerprints.read_file(
        sg.train(ending_run / "run.json", tmp_path / "child", stories, init_from=exported)
    )
    assert child.is_complete and child.train > parent.train and len(child.train - parent.train) == 10


def test_evaluate_reports_conditional_and_marginal_perplexity(model, tmp_path):
    result = sg.evaluate(model, limit=2, meteor=False, save=tmp_path)
    assert "planned outline" in result["provenance"]["perplexity"] and "faithfulness_other" in result
    # After 20 steps the generator barely depends on the outline, so the two perplexities are close.
    assert result["perplexity_marginal_bound"] == pytest.approx(result["perplexity"], rel=0.2)


def test_marginal_bound_counts_extracted_outline_once(model, monkeypatch):
    engine = model.engine("story")
    text = "The dog ran."
    sampled_outline = engine.codec.encode([["he", "was", "happy", "."]])
    monkeypatch.setattr(
        engine,
        "sample_outlines",
        lambda *_: [[engine.codec.encode([engine.codec.split_words(text)]), sampled_outline]],
    )
    extracted, sampled = model.score(["The dog"] * 2, [text] * 2, outline=[text, "He was happy."])
    expected = np.logaddexp(
        extracted.outline_log_probability + extracted.log_probability, sampled.log_probability - np.log(2)
    )
    assert estimate_marginal_bound(engine, [StoryRecord("The dog", (text,))], 0) == pytest.approx(
        [expected], abs=1e-3
    )


def test_moved_export_loads_in_new_process(run_cli, latent_run, model, tmp_path):
    run_cli("export", "--model", latent_run, "--output", tmp_path / "export")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    process = run_cli_subprocess("write", "The dog", "--json", "--model", moved)
    assert (json.loads(process.stdout), process.stderr) == (vars(model.write("The dog")), "")
    assert set(Run.open(moved).load_params()) == {"planner", "generator", "summarizer"}
    assert "exists already" in run_cli("export", "--model", latent_run, "--output", moved, status=1).err


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-3), ("int8", 1e-2)])
def test_quantized_export_is_within_tolerance(ending_run, tmp_path, precision, tolerance):
    run = Run.open(
        sg.export(ending_run, tmp_path / "export", precision=precision, overrides={"decode.beam_size": 2})
    )
    exact = flatten_tree(Run.open(ending_run).load_params())
    assert 0 < np.linalg.norm(flatten_tree(run.load_params()) - exact) / np.linalg.norm(exact) < tolerance
    assert run.settings.decode.beam_size == 2


def test_moved_run_resumes_and_changed_or_locked_run_is_rejected(run_cli, ending_run, tmp_path):
    run_directory = shutil.copytree(ending_run, tmp_path / "copy")
    command = ["train", "--config=keyphrase_loss_itf:tiny", "--workdir", run_directory, *SHORT_RUN_FLAGS]
    assert "model.width: 64 -> 32" in run_cli(*command, "--config.model.width=32", status=1).err
    assert "data hash" in run_cli(*command, "--data", write_stories(tmp_path / "other.csv"), status=1).err
    with filelock.FileLock(run_directory / ".lock"):
        assert "another process" in run_cli(*command, status=1).err
    assert "resuming from step 20\n" in run_cli(*command, "--config.train.steps=25").err
    assert read_metrics(run_directory)[-1]["step"] == 25
    shutil.rmtree(run_directory / "checkpoints")
    assert "previous-1" in run_cli(*command).err
    assert read_metrics(run_directory / "previous-1")[-1]["step"] == 25
    assert read_metrics(run_directory)[-1]["step"] == 20


def test_train_dry_run_validates_config_without_creating_workdir(run_cli, tmp_path):
    command = ["train", "--dry-run", "--workdir", tmp_path / "run", "--data=missing.csv"]
    run_cli(*command, "--config=latent")
    assert "--triples" in run_cli(*command, "--config=ie_ga", status=1).err
    assert not (tmp_path / "run").exists()


def test_init_from_copies_params_and_vocabulary(ending_run, tmp_path):
    stories = write_stories(tmp_path / "mine.csv")
    frozen_overrides = {"train.steps": 1, "train.finetune_factor": 0, "mesh.devices": 1}
    tuned = Run.open(
        sg.train(
            "keyphrase_loss_itf:tiny",
            tmp_path / "tuned",
            stories,
            init_from=ending_run,
            overrides=frozen_overrides,
        )
    )
    np.testing.assert_array_equal(
        flatten_tree(tuned.load_params()), flatten_tree(Run.open(ending_run).load_params())
    )
    assert tuned.codec.vocabulary.words == Run.open(ending_run).codec.vocabulary.words
    with pytest.raises(sg.StorygenError, match=r"model\.width: 64 -> 128"):
        sg.train("keyphrase_loss_itf:small", tmp_path / "other", stories, init_from=ending_run)


def test_word_vectors_initialize_embeddings(tmp_path):
    vector = np.arange(32) / 10
    stories = write_stories(tmp_path / "mine.csv", STORIES)
    (tmp_path / "glove.txt").write_text("cat " + " ".join(map(str, vector)))
    frozen_overrides = {"train.steps": 1, "train.learning_rate": 0, "mesh.devices": 1}
    run = Run.open(
        sg.train(
            "seq2seq:tiny",
            tmp_path / "run",
            stories,
            validation=stories,
            word_vectors=tmp_path / "glove.txt",
            overrides=frozen_overrides,
        )
    )
    np.testing.assert_allclose(
        run.load_params()["generator"]["embedding"]["table"][run.codec.encode_word("cat")[0]] * 32**0.5,
        vector,
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["write", " ", "--model", "{latent}"], "the title is empty"),
        (["write", "word " * 5000, "--model", "{latent}"], "the limit is 4,096"),
        (["write", "Dog", "--model", "{latent}", "--beam-size", "999"], "beam_size must be from 1 to 256"),
        (["write", "Dog", "--model", "{latent}", "--beam-size", "2", "--top-k", "5"], "not both"),
        (["write", "Dog", "--model", "{latent}", "--plan.temprature=1"], "did you mean temperature"),
        (["write", "Dog", "--model", "{endings}"], "use end"),
        (["write", "Dog", "--model", "{latent}", "--prefix", "It ran."], "does not support prefix"),
        (["write", "Dog", "--model", "{latent}", "--require", "cat"], "does not support require"),
        (["write", "Dog", "--model", "{latent}", "--long"], "does not support long"),
        (["write", "Dog", "--model", "{latent}", "--beat", "It ran."], "does not support beats"),
        (["write", "Dog", "--model", "{latent}", "--rerank", "true"], "does not support rerank"),
        (["infill", "It ___ away.", "--model", "{latent}"], "does not support infill"),
        (["summarize", CONTEXT, "--model", "{endings}"], "has no summarizer"),
        (["write", "Dog", "--model", "{directory}/absent"], "does not exist"),
        (["end", CONTEXT, "--model", "{endings}", "--keyphrase", "dragon"], "does not occur"),
        (["train", "--config=direct:tiny", "--workdir", "{directory}"], "is in use"),
        (
            ["train", "--config=direct:tiny", "--workdir", "{directory}/new", "--data", "absent.csv"],
            "absent.csv",
        ),
        (
            ["evaluate", "--outputs", "{directory}/one.txt", "--references", "{directory}/two.txt"],
            "1 items, but there are 2",
        ),
    ],
)
def test_invalid_input_prints_one_line_error_and_creates_no_files(
    run_cli, latent_run, ending_run, tmp_path, arguments, message
):
    (tmp_path / "one.txt").write_text("One.\n")
    (tmp_path / "two.txt").write_text("One.\nTwo.\n")
    output = run_cli(
        *(
            argument.format(latent=latent_run, endings=ending_run, directory=tmp_path)
            for argument in arguments
        ),
        status=1,
    )
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.txt", "two.txt"]


def test_run_with_untrained_generator_is_rejected(latent_run, monkeypatch, tmp_path):
    progress, params = Run.open(latent_run).load_checkpoint("best")
    monkeypatch.setattr(Run, "load_checkpoint", lambda *_: (progress | {"stage": 0}, params))
    for open_run in (sg.load, lambda run: sg.export(run, tmp_path / "export")):
        with pytest.raises(sg.StorygenError, match="not begun to train its generator"):
            open_run(latent_run)
    monkeypatch.setattr(Run, "load_checkpoint", lambda *_: (progress | {"stage": 1}, params))
    assert sg.load(latent_run).task == "story"


def test_latent_run_summarizes_only_after_its_summarizer_stage_has_begun(latent_run, model, monkeypatch):
    summary = model.summarize(CONTEXT, title="The cat", beam_size=1)
    assert (summary.title, summary.text) == ("The cat", CONTEXT) and summary.outline
    progress, params = Run.open(latent_run).load_checkpoint("best")
    monkeypatch.setattr(Run, "load_checkpoint", lambda *_: (progress | {"stage": 1}, params))
    with pytest.raises(sg.StorygenError, match="has no summarizer"):
        sg.load(latent_run).summarize(CONTEXT)


def test_cli_import_does_not_import_jax():
    script = "import sys, storygen_jax.cli; print(sorted({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_prepare_and_evaluate_outputs_do_not_import_jax():
    script = (
        "import sys, storygen_jax as sg; sg.prepare('direct:tiny'), sg.evaluate_outputs; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "storygen_jax.metrics" in modules and "jax" not in modules
