"""Measures how often stories entail their outlines, and how often they paste them.

A sentence is pasted if it contains at least 70% of the content-word stems of one outline sentence. A story
entails its outline if, with pasted sentences removed, entailment is the NLI model's most probable label.
Each passage of a long story is scored against its beat by the same rules.

Prints one JSON object per input file, in argument order. Requires torch and transformers.
"""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL_NAME = "facebook/bart-large-mnli"
PASTE_THRESHOLD = 0.7
STEM_LENGTH = 3
STOP_WORDS = frozenset(
    {"and", "but", "does", "for", "from", "her", "him", "his", "into", "its", "not"}
    | {"she", "that", "the", "their", "them", "they", "was", "who", "with", "yet"}
)
WORD_PATTERN = re.compile(r"\w{3,}")
SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])(?<!Mr\.)\s+")


@dataclass(frozen=True)
class Pair:
    """A story and its outline or, when `passage_index` is not None, a passage and its beat."""

    line_number: int
    title: str | None
    passage_index: int | None
    outline: str
    text: str


@dataclass(frozen=True)
class Verdict:
    """The result for one pair. `scored_text` is the pair's text without pasted sentences."""

    scored_text: str
    pasted: bool
    entailed: bool
    entailment_probability: float


class EntailmentClassifier:
    """The `MODEL_NAME` NLI model, on a CUDA device if one is available."""

    def __init__(self, batch_size: int) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.batch_size = batch_size
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
        # float32 on every device: lower precision can change the argmax.
        model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, dtype=torch.float32)
        self.model = model.to(self.device).eval()

    def predict_entailment(self, texts: list[str], hypotheses: list[str]) -> list[tuple[bool, float]]:
        """Returns, in input order, whether each text entails its hypothesis, and the probability.

        Batches are sorted by token count to minimize padding. Raises ValueError instead of truncating
        an input that exceeds the model's context length.
        """
        import torch

        token_ids = self.tokenizer(texts, hypotheses)["input_ids"]
        indices = sorted(range(len(texts)), key=lambda index: len(token_ids[index]), reverse=True)
        token_count, context_length = len(token_ids[indices[0]]), self.model.config.max_position_embeddings
        if token_count > context_length:
            raise ValueError(
                f"the pair with outline {hypotheses[indices[0]]!r} has {token_count} tokens; "
                f"the context length of {MODEL_NAME} is {context_length}"
            )
        label_id = self.model.config.label2id["entailment"]
        predictions = {}
        for start in range(0, len(indices), self.batch_size):
            batch_indices = indices[start : start + self.batch_size]
            batch = self.tokenizer.pad(
                {"input_ids": [token_ids[index] for index in batch_indices]}, return_tensors="pt"
            )
            with torch.inference_mode():
                logits = self.model(**batch.to(self.device)).logits.cpu()
            for index, row in zip(batch_indices, logits, strict=True):
                predictions[index] = int(row.argmax()) == label_id, float(row.softmax(-1)[label_id])
        return [predictions[index] for index in range(len(texts))]


def extract_stems(text: str) -> set[str]:
    """Returns the lowercase `STEM_LENGTH`-character prefixes of the content words in `text`."""
    return {word[:STEM_LENGTH] for word in set(WORD_PATTERN.findall(text.lower())) - STOP_WORDS}


def remove_pasted_sentences(text: str, outline: str) -> tuple[str, bool]:
    """Returns `text` without the sentences pasted from `outline`, and whether any was removed."""
    outline_stem_sets = [extract_stems(sentence) for sentence in SENTENCE_BOUNDARY_PATTERN.split(outline)]
    retained_sentences, pasted = [], False
    for sentence in SENTENCE_BOUNDARY_PATTERN.split(text):
        stems = extract_stems(sentence)
        if any(len(stems & expected) >= PASTE_THRESHOLD * len(expected) for expected in outline_stem_sets):
            pasted = True
        else:
            retained_sentences.append(sentence)
    return " ".join(retained_sentences), pasted


def parse_line(line: str, line_number: int) -> list[Pair]:
    """Returns the story pair of one JSON line, followed by its passage pairs."""
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, got {type(record).__name__}")
    for key in ("outline", "text"):
        if not isinstance(record.get(key), str):
            raise ValueError(f"{key} must be a string, got {record.get(key)!r}")
    beats, passages = record.get("beats") or [], record.get("passages") or []
    for key, values in (("beats", beats), ("passages", passages)):
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{key} must be a list of strings or null, got {values!r}")
    if len(beats) != len(passages):
        raise ValueError(f"beats and passages must have equal lengths, got {len(beats)} and {len(passages)}")
    title = record.get("title")
    return [Pair(line_number, title, None, record["outline"], record["text"])] + [
        Pair(line_number, title, index, beat, passage)
        for index, (beat, passage) in enumerate(zip(beats, passages, strict=True))
    ]


def read_pairs(path: Path) -> list[Pair]:
    """Returns all pairs in the JSON Lines file at `path`. Raises ValueError if it is invalid or empty."""
    pairs = []
    with path.open(encoding="utf-8") as file:
        for line_number, line in enumerate(file, start=1):
            if line.strip():
                try:
                    pairs += parse_line(line, line_number)
                except ValueError as error:
                    raise ValueError(f"{path}:{line_number}: {error}") from error
    if not pairs:
        raise ValueError(f"{path}: expected at least one story, got 0")
    return pairs


def score_pairs(pairs: Sequence[Pair], classifier: EntailmentClassifier) -> list[Verdict]:
    """Returns one verdict per pair, in the order of `pairs`."""
    filtered = [remove_pasted_sentences(pair.text, pair.outline) for pair in pairs]
    predictions = classifier.predict_entailment(
        [text for text, _ in filtered], [pair.outline for pair in pairs]
    )
    return [
        Verdict(text, pasted, entailed, probability)
        for (text, pasted), (entailed, probability) in zip(filtered, predictions, strict=True)
    ]


def compute_metrics(pairs: Sequence[Pair], verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Returns counts and rates in [0, 1]. The `passage_` keys are present only if there are passages."""
    groups: dict[str, list[Verdict]] = {}
    for pair, verdict in zip(pairs, verdicts, strict=True):
        groups.setdefault("" if pair.passage_index is None else "passage_", []).append(verdict)
    metrics: dict[str, float] = {}
    for prefix, group in groups.items():
        metrics[f"{prefix}count"] = len(group)
        metrics[f"{prefix}entailment_rate"] = sum(verdict.entailed for verdict in group) / len(group)
        metrics[f"{prefix}paste_rate"] = sum(verdict.pasted for verdict in group) / len(group)
    return metrics


def evaluate_files(paths: Sequence[Path], details_path: Path | None, batch_size: int) -> None:
    """Prints the metrics of each file in `paths`, and writes per-pair verdicts to `details_path`."""
    # Validate every input before loading the model.
    pairs_by_path = [(path, read_pairs(path)) for path in paths]
    with ExitStack() as stack:
        details_file = stack.enter_context(details_path.open("w", encoding="utf-8")) if details_path else None
        classifier = EntailmentClassifier(batch_size)
        for path, pairs in pairs_by_path:
            verdicts = score_pairs(pairs, classifier)
            print(json.dumps({"file": str(path)} | compute_metrics(pairs, verdicts)), flush=True)
            if details_file:
                for pair, verdict in zip(pairs, verdicts, strict=True):
                    print(json.dumps({"file": str(path)} | asdict(pair) | asdict(verdict)), file=details_file)


def main() -> None:
    """Parses the command line and evaluates its files. Exits with status 2 on invalid input."""
    parser = argparse.ArgumentParser("python -m benchmarks.plot_following", description=__doc__)
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="STORIES.jsonl", help="output of `storygen write --json`"
    )
    parser.add_argument("--details", type=Path, metavar="FILE", help="write one JSON line per pair to FILE")
    parser.add_argument("--batch-size", type=int, default=16, help="pairs per forward pass (default: 16)")
    arguments = parser.parse_args()
    if arguments.batch_size < 1:
        parser.error(f"--batch-size must be at least 1, got {arguments.batch_size}")
    if arguments.details and arguments.details.resolve() in {path.resolve() for path in arguments.paths}:
        parser.error(f"--details would overwrite the input file {arguments.details}")
    try:
        evaluate_files(arguments.paths, arguments.details, arguments.batch_size)
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install torch and transformers (see benchmarks/requirements.txt)")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
