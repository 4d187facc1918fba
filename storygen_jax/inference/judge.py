"""Inference with the Story Cloze judge: accuracy, and win rates between two systems."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from storygen_jax.common_types import PathLike
from storygen_jax.config.model_schema import BertSettings
from storygen_jax.data.fingerprints import StoryFingerprints, compute_story_fingerprint
from storygen_jax.data.pairs import PairEncoder, read_cloze_choices
from storygen_jax.data.readers import SkippedRow, summarize_skipped_rows
from storygen_jax.errors import StorygenError, require
from storygen_jax.inference.batcher import Batcher
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.metrics.arguments import to_aligned_lists
from storygen_jax.networks.bert import Bert
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.recipes.judge import JUDGE
from storygen_jax.runs.run import Run
from storygen_jax.runtime.backend import enable_compilation_cache
from storygen_jax.text.vocabulary import WordVocabulary


class Judge:
    """Scores story endings with a model trained with the `judge` config.

    Args:
        path: Run or export directory.

    Attributes:
        run: The opened run.
        fingerprint: SHA-256 of the classifier head, which identifies the checkpoint.
    """

    def __init__(self, path: PathLike) -> None:
        enable_compilation_cache()
        self.run = Run.open(resolve_model_directory(path))
        settings = self.run.settings.model
        vocabulary = self.run.codec.vocabulary
        if not (isinstance(settings, BertSettings) and isinstance(vocabulary, WordVocabulary)):
            raise StorygenError(f"{path} is not a judge model; train one with --config=judge")
        self._encode_pair = PairEncoder(vocabulary.words, settings.positions, settings.cased)
        network = Bert(len(vocabulary.words), jnp.float32, settings, self._encode_pair.separator)
        self._apply_network = jax.jit(
            lambda variables, batch: network.apply({"params": variables.params[JUDGE]}, batch["pair"])
        )
        params = self.run.load_params()
        self._batcher = Batcher(ModelVariables(params), self.run.settings.mesh)
        # Every training step updates the head, so hashing it is sufficient.
        self.fingerprint = hashlib.sha256(params[JUDGE]["head"]["kernel"].tobytes()).hexdigest()
        self._logit_cache: dict[tuple[int, ...], float] = {}

    def logits(self, contexts: Sequence[str], endings: Sequence[str]) -> np.ndarray:
        """Computes a logit for each (context, ending) pair.

        Each distinct pair is evaluated once and cached, so identical endings tie exactly.

        Args:
            contexts: N story contexts.
            endings: One ending per context.

        Returns:
            Logits of shape [N]; higher means a more likely ending.
        """
        contexts, endings = to_aligned_lists(contexts=contexts, endings=endings)
        rows = [tuple(self._encode_pair(*pair)) for pair in zip(contexts, endings, strict=True)]
        uncached_rows = [row for row in dict.fromkeys(rows) if row not in self._logit_cache]
        logits = self._batcher.map_examples(
            self._apply_network, [{"pair": row} for row in uncached_rows], "judging"
        )
        self._logit_cache.update(zip(uncached_rows, logits, strict=True))
        return np.array([self._logit_cache[row] for row in rows])

    def win_rate(
        self, contexts: Sequence[str], outputs: Sequence[str], baseline: Sequence[str]
    ) -> dict[str, Any]:
        """Computes how often `outputs` score higher than `baseline`.

        Args:
            contexts: Story contexts.
            outputs: One ending to evaluate per context.
            baseline: One ending to compare against per context.

        Returns:
            "win_rate" in percent, with a tie counted as half a win; "margin", the half-width of its 95%
            confidence interval; and the counts "wins", "ties", "losses" and "count".
        """
        signs = np.sign(self.logits(contexts, outputs) - self.logits(contexts, baseline))
        counts = {
            name: int((signs == sign).sum()) for name, sign in (("wins", 1), ("ties", 0), ("losses", -1))
        }
        percentages = 50 * (signs.astype(float) + 1)
        margin = float(1.96 * percentages.std() / len(signs) ** 0.5)
        return {"win_rate": float(percentages.mean()), "margin": margin, **counts, "count": len(signs)}

    def accuracy(self, cloze: PathLike, encoding: str | None = None) -> dict[str, Any]:
        """Computes Story Cloze accuracy: the win rate of the correct endings over the incorrect ones.

        Args:
            cloze: Labelled Story Cloze file.
            encoding: Text encoding of the file.

        Returns:
            "accuracy" in percent; "margin" and "count" as in `win_rate`; the skipped rows, which are the
            items that the judge was trained on; and "notes".
        """
        fingerprints = StoryFingerprints.read_file(self.run.path)
        stories = []
        skipped = []
        for story in read_cloze_choices(Path(cloze), encoding):
            if compute_story_fingerprint(story.sentences[:-1]) in fingerprints.train:
                assert story.location
                skipped.append(SkippedRow(*story.location, "is a training item of the judge"))
            else:
                stories.append(story.sentences)
        require(stories, f"the judge was trained on every item of {cloze}; pass held-out items")
        contexts = [" ".join(story[:-2]) for story in stories]
        correct_endings = [story[-2] for story in stories]
        incorrect_endings = [story[-1] for story in stories]
        result = self.win_rate(contexts, correct_endings, incorrect_endings)
        scores = {"accuracy": result["win_rate"], "margin": result["margin"], "count": result["count"]}
        note = "cannot tell whether the judge was trained on these items: it has no story fingerprints"
        return (
            scores | summarize_skipped_rows(skipped) | {"notes": [] if fingerprints.is_complete else [note]}
        )
