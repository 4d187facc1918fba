"""What each word of a text drew on, and how much it surprised the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from storygen_jax.api.figures import Figure, plot_explanation
from storygen_jax.api.model import Model, load
from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task
from storygen_jax.data.examples import TEXTS
from storygen_jax.errors import require
from storygen_jax.inference.batcher import EncodedExample
from storygen_jax.inference.encoding import encode_ending_prompt, encode_story_prompt, encode_target
from storygen_jax.pretrained.hub import BUNDLED
from storygen_jax.text.codec import Codec
from storygen_jax.tokens import EOS, SEP, UNK

MAX_WORDS = 400
"""On either side of the picture."""


@dataclass(frozen=True)
class Explanation:
    """`weights[i, j]` is how much `words[i]` drew on `read[j]`, a word of the text that `parts[j]` names.

    By `attention`, each row sums to one. By `omission`, it is the bits of surprise that leaving `read[j]`
    out adds. `surprise` is each word's -log2 probability. Only an ending has `keyphrase_scores`.
    """

    source: str
    outline: str | None
    text: str
    words: list[str]
    surprise: np.ndarray
    read: list[str]
    parts: list[str]
    method: str
    weights: np.ndarray
    keyphrase_scores: np.ndarray | None

    def figure(self) -> Figure:
        return plot_explanation(self)

    def save(self, path: PathLike) -> Path:
        return self.figure().save(path)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


def explain(
    source: str,
    text: str | None = None,
    *,
    model: PathLike | Model = BUNDLED,
    outline: str | None = None,
    task: Task | None = None,
    seed: int = 0,
) -> Explanation:
    """Explains a story for a title, or an ending for a context. With no `text`, the model writes one."""
    loaded = model if isinstance(model, Model) else load(model)
    task = task or loaded.task
    engine, target = loaded.engine(task), TEXTS[task][1]
    codec = engine.codec
    require(
        engine.settings.recipe != "skeleton", "explain takes whole stories, and SKELETON writes by sentence"
    )
    require(task == "story" or outline is None, "an ending has no outline")
    if task == "ending":
        row, names = encode_ending_prompt(codec, source)[0], ["context"]
        text = loaded.end(source, seed=seed).text if text is None else text
    else:
        if text is None:
            story = loaded.write(source, outline=outline, seed=seed)
            outline, text = story.outline, story.text
        else:
            outline = loaded.score(source, text, outline=outline, task=task).outline
        row, names = encode_story_prompt(codec, source, outline), list(engine.roles["generator"].sources)
    row[target] = encode_target(codec, task, text)

    written = _words(codec, row[target])
    read = [(name, span) for name in names for span in _words(codec, row[name])]
    require(max(len(written), len(read)) <= MAX_WORDS, f"explain takes texts of at most {MAX_WORDS} words")

    def surprise(rows: Sequence[EncodedExample]) -> np.ndarray:
        scores = engine.compute_log_probabilities("generator", rows)
        return -np.array([[values[span].sum() for span in written] for values in scores]) / math.log(2)

    attention = engine.compute_attention("generator", row) if task == "ending" else None
    if attention is None:
        without = [row | {name: row[name][: span.start] + row[name][span.stop :]} for name, span in read]
        weights = (surprise(without) - surprise([row])).T
    else:
        weights = np.array([[attention[word, span].sum() for _, span in read] for word in written])
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)

    def spelled(ids: Sequence[int]) -> str:
        return "".join(codec.vocabulary.decode(ids)) or codec.vocabulary.get_token_name(ids[0])

    scores = np.array([sum(row["keyphrase_scores"][s]) for _, s in read]) if task == "ending" else None
    return Explanation(
        source=source,
        outline=outline,
        text=text,
        words=[spelled(row[target][span]) for span in written],
        surprise=surprise([row])[0],
        read=[spelled(row[name][span]) for name, span in read],
        parts=[name for name, _ in read],
        method="omission" if attention is None else "attention",
        weights=weights,
        keyphrase_scores=scores,
    )


def _words(codec: Codec, ids: Sequence[int]) -> list[slice]:
    """Where each word's tokens are. The marks that end sentences and texts belong to no word."""
    starts_word, spans = codec.vocabulary.get_word_start_mask(), list[slice]()
    for index, token in enumerate(ids):
        if token in (SEP, EOS):
            continue
        continues = spans and spans[-1].stop == index and not starts_word[token] and token != UNK
        spans.append(slice(spans.pop().start if continues else index, index + 1))
    return spans
