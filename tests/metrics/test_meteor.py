from importlib import metadata

import pytest
from pytest import approx

from storygen_jax.errors import StorygenError
from storygen_jax.metrics import meteor, paired_bootstrap, score_texts

requires_meteor = pytest.mark.skipif(
    bool(meteor.get_meteor_unavailable_reason()), reason="needs Java and the meteor extra"
)

CAT_PAIR = "the cat was sat on the mat", "the cat sat on the mat"
MILK_PAIR = "tom went to the store and bought milk .", "tom drove to the shop to buy some milk ."
CAT_RESPONSE = "7 6 4 3  3 3 3 3  0 0 0 0  0 0 0 0  0 0 0 0  2 6 6"  # The jar's output for CAT_PAIR.


@pytest.fixture
def mock_meteor_extra(monkeypatch, tmp_path):
    """Mocks the `meteor` extra as installed, and sets PATH to an empty directory."""
    monkeypatch.setattr(meteor, "_find_jar", lambda: tmp_path / "meteor.jar")
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def install_mock_java(mock_meteor_extra, tmp_path):
    """Returns a function that installs a shell script as `java`."""

    def install_script(script):
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)

    return install_script


def test_missing_java_skips_meteor_and_reports_reason(mock_meteor_extra):
    scores = score_texts(["a"], ["a"], "story")
    assert scores["meteor"] is None
    assert "`java` is not on PATH" in scores["provenance"]["tools"]["meteor"]
    assert "meteor" not in paired_bootstrap(["a"], ["b"], ["a"], "story", samples=1)


def test_unavailable_reason_names_missing_extra(monkeypatch):
    def raise_package_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", raise_package_not_found)
    assert ".[meteor]" in meteor.get_meteor_unavailable_reason()


def test_response_parsing_ignores_jvm_warnings(install_mock_java):
    install_mock_java(f"echo '[0.001s][warning][os] no cgroup'; echo '{CAT_RESPONSE}'")
    [row] = meteor.compute_meteor_statistics([CAT_PAIR[0].split()], [[CAT_PAIR[1].split()]])
    assert meteor.compute_meteor_scores(row)["meteor"] == approx(51.20, abs=0.005)


def test_a_request_is_one_line_with_two_separators(install_mock_java, tmp_path):
    install_mock_java(f"/bin/cat > '{tmp_path}/requests'; echo '{CAT_RESPONSE}'")
    meteor.compute_meteor_statistics([["a\nb", "|||", "é"]], [[["c\r|||d"]]])
    assert (tmp_path / "requests").read_bytes() == "SCORE ||| c d ||| a b é\n".encode()


@pytest.mark.parametrize(
    ("script", "message"),
    [("exit 3", "status 3"), ("exit 0", "incomplete response"), ("echo 1 2 3", "incomplete response")],
)
def test_subprocess_error_includes_stderr(install_mock_java, script, message):
    install_mock_java(f"echo 'no heap' >&2; {script}")
    with pytest.raises(StorygenError, match=f"(?s){message}.*no heap"):
        score_texts(["a"], ["a"], "story")


def test_hung_subprocess_times_out(install_mock_java, monkeypatch):
    install_mock_java("exec /bin/sleep 60")
    monkeypatch.setattr(meteor, "BASE_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(StorygenError, match="timed out"):
        score_texts(["a"], ["a"], "story")


@pytest.mark.slow
@requires_meteor
def test_single_pair_scores_match_expected():
    pairs = [CAT_PAIR, MILK_PAIR, ("café | | | .", "café | | | ."), ("", "a dog"), ("a dog", ""), ("", "")]
    rows = meteor.compute_meteor_statistics([a.split() for a, _ in pairs], [[b.split()] for _, b in pairs])
    scores = [meteor.compute_meteor_scores(row)["meteor"] for row in rows]
    assert scores == approx([51.20, 27.43, 100, 0, 0, 0], abs=0.005)


@pytest.mark.slow
@requires_meteor
def test_corpus_score_matches_pycocoevalcap():
    from pycocoevalcap.meteor.meteor import Meteor

    pairs = [
        CAT_PAIR,
        MILK_PAIR,
        ("a dog ran .", "a dog ran ."),
        ("the dogs walked", "the dog walks"),  # A complete match by stems.
        ("he left in spite of the rain", "despite the rain , he went away"),  # A paraphrase.
        ("", "sue slept ."),
    ]
    outputs, references = zip(*pairs, strict=True)
    expected, _ = Meteor().compute_score(
        {i: [text] for i, text in enumerate(references)}, {i: [text] for i, text in enumerate(outputs)}
    )
    scores = score_texts(outputs, references, "story")
    assert scores["meteor"] == approx(100 * expected)
    assert scores["provenance"]["tools"]["meteor"].startswith("METEOR 1.5")


@pytest.mark.slow
@requires_meteor
def test_meteor_uses_best_reference():
    assert score_texts(CAT_PAIR[0], [MILK_PAIR[1], CAT_PAIR[1]], "story")["meteor"] == approx(
        51.20, abs=0.005
    )


@pytest.mark.slow
@requires_meteor
def test_the_bootstrap_includes_meteor():
    result = paired_bootstrap([CAT_PAIR[0]] * 3, [""] * 3, [CAT_PAIR[1]] * 3, "story", samples=10)["meteor"]
    assert [result[key] for key in ("difference", "low", "high")] == approx([51.20] * 3, abs=0.005)
