"""Tests the multitask commands: on a stub engine, and end to end on a briefly trained model."""

import json

import pytest
from fixtures import STORIES, write_stories
from multitask_fixtures import StubEngine

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.data.readers import read_stories
from storygen_jax.inference.pipelines.multitask import MultitaskStoryPipeline


@pytest.fixture
def run_stub_command(monkeypatch, capsys):
    engine = StubEngine(
        planner=["Tom seeks a pet."],
        generator=["He ran. | He fell.", "He saw an otter."],
        passage_generator=lambda call: [f"Yes. | {call.get_text('outline')}"],
        infiller=["cat", "dog"],
        summarizer=["Rain falls."],
    )
    monkeypatch.setattr(sg.Model, "get_pipeline", lambda *_: MultitaskStoryPipeline(engine))

    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run_command


def test_write_prints_prefix_and_required_word_without_control_sequences(run_stub_command):
    output = run_stub_command(
        "write", "\x1b[1mCat\x07", "--outline", "Tom walks.", "--prefix", "Tom left.", "--require", "otter"
    )
    assert output == "Title:   Cat\nOutline: Tom walks.\nStory:   Tom left. He saw an otter.\n\n"


def test_write_long_prints_beats(run_stub_command):
    assert run_stub_command("write", "Cat", "--long").splitlines() == [
        "Title:   Cat",
        "Outline: Tom seeks a pet.",
        "Beat 1:  He ran.",
        "Beat 2:  He fell.",
        "Story:   Yes. He ran. Yes. He fell.",
        "",
    ]


def test_json_of_given_beats_is_a_training_record(run_stub_command, tmp_path):
    path = tmp_path / "stories.jsonl"
    path.write_text(run_stub_command("write", "Cat", "--beat", "Tom ran.", "--beat", "Mia won.", "--json"))
    (story,) = read_stories(path).stories
    assert (story.beats, story.passage_lengths) == (("Tom ran.", "Mia won."), (2, 2))


def test_infill_prints_alternatives_for_each_line(run_stub_command, tmp_path):
    (tmp_path / "input.txt").write_text("Tom had a ___.\nA ___ ran.\n")
    output = run_stub_command("infill", "--input", tmp_path / "input.txt", "-n", 2)
    assert output.splitlines() == ["Tom had a cat.", "Tom had a dog.", "A cat ran.", "A dog ran."]


def test_summarize_labels_only_stories_without_outline(run_stub_command, tmp_path):
    assert run_stub_command("summarize", "Rain began. Mia ran.") == "Rain falls.\n"
    (tmp_path / "input.csv").write_text("title,outline,story\nCat,A pet runs.,It ran.\nRain,,Rain began.\n")
    path = tmp_path / "labelled.jsonl"
    path.write_text(run_stub_command("summarize", "--input", tmp_path / "input.csv", "--json"))
    assert [(story.title, story.outline, story.sentences) for story in read_stories(path).stories] == [
        ("Cat", "A pet runs.", ("It ran.",)),
        ("Rain", "Rain falls.", ("Rain began.",)),
    ]


@pytest.fixture(scope="module")
def multitask_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multitask")
    stories = write_stories(directory / "stories.csv")
    overrides = {"train.steps": 60, "train.batch_size": 4, "model.layers": 1, "mesh.devices": 1}
    return sg.train("multitask:tiny", directory / "run", stories, validation=stories, overrides=overrides)


@pytest.mark.slow
def test_story_depends_on_seed_but_not_on_batch(multitask_run):
    model = sg.load(multitask_run)
    titles = ["Lost Cat", "Big Race", "Mia"] * 2
    prefixes = [None, None, None, "Tom  had a", "Ana fell.", None]
    options = {"outline": "Tom ran.", "samples": 2, "temperature": 1.5, "sentences": 2}
    stories = model.write(titles, prefix=prefixes, **options)
    for title, prefix, story in zip(titles, prefixes, stories, strict=True):
        assert story == model.write(title, prefix=prefix, **options) and story.text.startswith(prefix or "")
    many_titles = [f"Cat {number}" for number in range(40)]  # Enough to be batched.
    assert model.write([titles[0], *many_titles], **options)[0] == stories[0]
    assert model.write(titles[0], seed=1, **options) != stories[0]


@pytest.mark.slow
def test_trained_model_performs_every_command(multitask_run, capsys):
    def run_command(*arguments):
        assert main([*arguments, "--json", f"--model={multitask_run}"]) == 0
        return json.loads(capsys.readouterr().out)

    context = " ".join(STORIES[0][1:-1])
    assert "garden" in run_command("end", context, "--keyphrase=garden")["text"]
    story = run_command(
        "write", "Cat", "--beat=Tom ran.", "--beat=He fell.", "--require=pizza", "--samples=4"
    )
    assert "pizza" in story["text"] and story["text"] == " ".join(story["passages"])
    result = run_command("infill", "Tom  had a ___.", "--samples=2")
    assert result["text"] == f"Tom  had a {result['fills'][0]}."


@pytest.mark.slow
def test_run_json_as_config_resumes_its_run(multitask_run, capsys):
    stories = multitask_run.parent / "stories.csv"
    options = [f"--workdir={multitask_run}", f"--data={stories}", f"--validation={stories}"]
    assert main(["train", f"--config={multitask_run}/run.json", *options]) == 0
    assert "resuming from step 60" in capsys.readouterr().err
