"""Tests the commands, code blocks and links in the documentation."""

import csv
import itertools
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import openpyxl
import pytest
from fixtures import FABLES, make_random_batch, write_fables

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.cli.parser import parse_arguments
from storygen_jax.decoding.beam import beam_search
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.roles import Role, init_role_params

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh|bash")).replace("\\\n", "").splitlines()
    commands = [line.partition(" > ")[0] for line in lines if re.match("storygen [^$]*$", line)]
    return [shlex.split(command, comments=True)[1:] for command in commands]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse_and_links_resolve(page):
    for command in extract_commands(page):
        assert parse_arguments(command).command == command[0]
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "usage.md").read_text(encoding="utf-8")
    assert [name for name in sg.__all__ if not re.search(rf"`(sg\.)?{name}\b", reference)] == []


def test_tests_cited_in_reliability_page_exist():
    defined = {
        name
        for file in ROOT.glob("tests/**/*.py")
        for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    cited = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "reliability.md").read_text(encoding="utf-8")))
    assert len(cited) > 40 and cited - defined == set()


def test_readme_contains_output_of_write_command(capsys):
    assert main(["write", "Back to school"]) == 0
    assert capsys.readouterr().out.strip() in (ROOT / "README.md").read_text(encoding="utf-8")


def test_example_network_beam_scores_match_teacher_forcing():
    namespace = {"__name__": __name__}
    batch = make_random_batch()
    exec(*extract_code_blocks(ROOT / "docs" / "architecture.md", "python"), namespace)
    role = Role(namespace["BagOfWords"](12, np.float32, 4), "bag", ("title",), "story")
    variables = ModelVariables(init_role_params({"generator": role}, 0))
    hypotheses = jax.jit(lambda: beam_search(role.make_decoder(variables, batch), 2, 4))()
    teacher_forced = jax.jit(role.compute_log_probabilities)(
        variables, batch | {"story": hypotheses.tokens_BxKxT[:, 0]}
    )
    np.testing.assert_allclose(hypotheses.scores_BxK[:, 0], teacher_forced.sum(1), atol=1e-5)


@pytest.fixture
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workbook = openpyxl.Workbook()
    for row in csv.reader(write_fables(tmp_path / "stories.csv").read_text(encoding="utf-8").splitlines()):
        workbook.active.append(row)
    workbook.save(tmp_path / "mine.xlsx")


@pytest.mark.slow
def test_readme_commands_succeed(scratch_directory):
    """Uses `:tiny` configs. Other tests cover `demo` and the training runs of `reproduce`."""
    extra_flags = {
        "train": ["--config.train.steps=1", "--config.mesh.devices=1"],
        "evaluate": ["--no-meteor"],
        "reproduce": ["--size=tiny", "--minutes=1e-9"],
    }
    for name, *options in extract_commands(ROOT / "README.md"):
        options = [re.sub("^--config=direct$", r"\g<0>:tiny", option) for option in options]
        assert name == "demo" or main([name, *options, *extra_flags.get(name, [])]) == 0
    for code in extract_code_blocks(ROOT / "README.md", "python"):
        exec(code, {})


@pytest.mark.slow
def test_tutorial_fine_tuning_halves_held_out_perplexity(scratch_directory):
    """Stops at the first GPT-2 command, which needs a download."""
    commands = extract_commands(ROOT / "docs" / "tutorial.md")
    for name, *options in itertools.takewhile(lambda command: "gpt2" not in shlex.join(command), commands):
        extra_flags = {"train": ["--config.mesh.devices=1"], "evaluate": ["--no-meteor"]}.get(name, [])
        assert name == "demo" or main([name, *options, *extra_flags]) == 0
    unseen = ("The owl", " ".join(FABLES[0][1:]).replace("hare", "owl"))
    assert sg.load("my-model").score(*unseen).perplexity < sg.load().score(*unseen).perplexity / 2
