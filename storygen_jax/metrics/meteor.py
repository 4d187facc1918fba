"""METEOR 1.5 (Denkowski and Lavie 2014), computed with the jar in pycocoevalcap.

The jar aligns each pair and returns counts. They are aggregated here, because a bootstrap needs thousands
of corpus scores. NLTK's METEOR is an older formula on a different scale, so there is no fallback.
"""

import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from storygen_jax.errors import StorygenError
from storygen_jax.metrics.common import Tokens

# The jar's parameters for English.
ALPHA = 0.85
BETA = 0.2
GAMMA = 0.6
DELTA = 0.75
MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # Exact, stem, synonym, paraphrase.

# Layout of a statistics row. Every field except CHUNKS is an (output, reference) pair.
LENGTHS = slice(0, 2)
FUNCTION_WORDS = slice(2, 4)
MATCHES = slice(4, 20)  # For each matcher, a pair for content words and a pair for function words.
CHUNKS = 20
MATCHED_WORDS = slice(21, 23)
FIELD_COUNT = 23

# The timeout only detects a hung process, so it is far above the run time on a loaded machine.
BASE_TIMEOUT_SECONDS = 120.0
TIMEOUT_SECONDS_PER_CHARACTER = 0.001


def _find_jar() -> Path | None:
    try:
        package = metadata.distribution("pycocoevalcap")
    except metadata.PackageNotFoundError:
        return None
    return Path(str(package.locate_file("pycocoevalcap/meteor/meteor-1.5.jar")))


def get_meteor_unavailable_reason() -> str | None:
    """Returns the missing dependency and how to install it, or `None` if METEOR is available."""
    if _find_jar() is None:
        return "the `meteor` extra is not installed (pip install '.[meteor]' in the project directory)"
    if shutil.which("java") is None:
        return "`java` is not on PATH (install a Java runtime)"
    return None


def _format_request_field(tokens: Tokens) -> str:
    """Joins `tokens`, removing line breaks and separators, which would misalign later responses."""
    return " ".join(" ".join(tokens).replace("|||", " ").split())


def _make_meteor_error(reason: str, stderr: bytes | None) -> StorygenError:
    stderr_tail = (stderr or b"").decode(errors="replace").strip()[-2000:] or "(empty)"
    return StorygenError(f"METEOR {reason}. Check Java, or disable METEOR. stderr:\n{stderr_tail}")


def _run_jar(requests: Sequence[str]) -> np.ndarray:
    """Returns one row of counts per request. All requests are sent at once, to avoid a pipe deadlock."""
    java_command = ["java", "-Xmx2G", "-Dfile.encoding=UTF-8", "-jar", str(_find_jar())]
    command = [*java_command, "-", "-", "-stdio", "-l", "en", "-norm"]
    text = "".join(f"{request}\n" for request in requests)
    timeout = BASE_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_CHARACTER * len(text)
    try:
        process = subprocess.run(command, input=text.encode(), capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired as error:
        raise _make_meteor_error(f"timed out after {timeout:.0f} s", error.stderr) from error
    except OSError as error:
        raise _make_meteor_error(f"could not start ({error})", None) from error
    if process.returncode:
        raise _make_meteor_error(f"exited with status {process.returncode}", process.stderr)
    # Java prints some of its own warnings on stdout.
    responses = [line.split() for line in process.stdout.splitlines() if line[:1].isdigit()]
    if len(responses) != len(requests) or any(len(response) != FIELD_COUNT for response in responses):
        raise _make_meteor_error("returned an incomplete response", process.stderr)
    return np.array(responses, float)


def compute_meteor_statistics(
    outputs: Sequence[Tokens], references: Sequence[Sequence[Tokens]]
) -> np.ndarray:
    """Returns the counts of each of `outputs` against the best of its `references`: [items, FIELD_COUNT]."""
    pairs = zip(outputs, references, strict=True)
    rows = _run_jar(
        [
            " ||| ".join(["SCORE", *map(_format_request_field, [*item_references, output])])
            for output, item_references in pairs
        ]
    )
    # In the jar's corpus score, a pair that matches completely in one chunk adds no fragmentation.
    is_full_match = (rows[:, MATCHED_WORDS] == rows[:, LENGTHS]).all(axis=1) & (rows[:, CHUNKS] == 1)
    rows[is_full_match, CHUNKS] = 0
    return rows


def compute_meteor_scores(summed_statistics: np.ndarray) -> dict[str, float]:
    """Returns METEOR (0 to 100) from a sum of `compute_meteor_statistics` rows."""
    if not summed_statistics[MATCHED_WORDS].all():
        return {"meteor": 0.0}
    word_weights = np.array([DELTA, 1 - DELTA])
    word_counts = np.array(
        [summed_statistics[LENGTHS] - summed_statistics[FUNCTION_WORDS], summed_statistics[FUNCTION_WORDS]]
    )
    matches = np.tensordot(MATCHER_WEIGHTS, summed_statistics[MATCHES].reshape(4, 2, 2), axes=1)
    precision, recall = (word_weights @ matches) / (word_weights @ word_counts)
    f_mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
    fragmentation = summed_statistics[CHUNKS] / summed_statistics[MATCHED_WORDS].mean()
    return {"meteor": float(100 * f_mean * (1 - GAMMA * fragmentation**BETA))}
