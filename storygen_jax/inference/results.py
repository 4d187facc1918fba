"""Result types of `Model`. Field names are also the JSON keys; notebooks render results as HTML."""

import re
from dataclasses import dataclass
from html import escape

from storygen_jax.text.tokenization import normalize_text


@dataclass(frozen=True)
class Story:
    """A generated story.

    Attributes:
        title: Input title.
        outline: Outline that `text` is conditioned on; None for a model with no planner.
        text: Generated story.
    """

    title: str
    outline: str | None
    text: str

    def _repr_html_(self) -> str:
        outline = f"<p><i>{escape(self.outline)}</i></p>" if self.outline else ""
        return _render_html_card(f"<b>{escape(self.title)}</b>{outline}<p>{escape(self.text)}</p>")


@dataclass(frozen=True)
class LongStory(Story):
    """A story told in passages. `outline` is None if the user gave the beats.

    Attributes:
        beats: One sentence for each step of the plot.
        passages: The text of each beat. `text` is any prefix, followed by these.
    """

    beats: list[str]
    passages: list[str]


@dataclass(frozen=True)
class Infill:
    """A text with its gaps filled.

    Attributes:
        template: Input text, in which `___` marks each gap.
        text: `template` with each gap replaced, and otherwise unchanged.
        fills: The generated text of each gap.
    """

    template: str
    text: str
    fills: list[str]

    def _repr_html_(self) -> str:
        return _render_html_card(f"<p>{escape(self.text)}</p>")


@dataclass(frozen=True)
class Summary:
    """The outline of a story. Its JSON form is a training record.

    Attributes:
        title: Input title, if any.
        outline: The summary of the plot.
        text: Input story.
    """

    title: str | None
    outline: str
    text: str

    def _repr_html_(self) -> str:
        return _render_html_card(f"<p><i>{escape(self.outline)}</i></p>")


@dataclass(frozen=True)
class Ending:
    """A generated story ending.

    Attributes:
        context: Input sentences that precede the ending.
        keyphrases: User-supplied keyphrases, or RAKE keyphrases in descending order of score.
        text: Generated ending.
    """

    context: str
    keyphrases: list[str]
    text: str

    def highlighted(self) -> list[tuple[str, bool]]:
        """Splits the context into (text, is_keyphrase) spans."""
        pattern = "|".join(map(re.escape, sorted(self.keyphrases, key=len, reverse=True))) or "(?!)"
        spans = re.split(rf"(?<!\w)({pattern})(?!\w)", normalize_text(self.context), flags=re.IGNORECASE)
        return [(span, index % 2 == 1) for index, span in enumerate(spans) if span]

    def _repr_html_(self) -> str:
        spans = (
            f"<mark>{escape(text)}</mark>" if is_keyphrase else escape(text)
            for text, is_keyphrase in self.highlighted()
        )
        return _render_html_card(f"{''.join(spans)} <b>{escape(self.text)}</b>")


@dataclass(frozen=True)
class Score:
    """Likelihood of a text under a model. Log-probabilities are in nats.

    Attributes:
        source: Title or context.
        outline: Outline that `text` is conditioned on, if any.
        text: Scored story or ending.
        log_probability: log P(text | source, outline).
        outline_log_probability: log P(outline | source); None if no planner scored the outline.
        words: Number of words, with the end of the text counted as one.
        unknown_words: Number of out-of-vocabulary words.
        perplexity: Perplexity per word.
        tokens: Tokens of `text`.
        token_log_probabilities: Log-probability of each token.
    """

    source: str
    outline: str | None
    text: str
    log_probability: float
    outline_log_probability: float | None
    words: int
    unknown_words: int
    perplexity: float
    tokens: list[str]
    token_log_probabilities: list[float]

    def _repr_html_(self) -> str:
        tokens = " ".join(
            f'<span title="{value:.2f}" style="background: rgba(221, 107, 32, {min(-value / 12, 1):.2f})">'
            f"{escape(token)}</span>"
            for token, value in zip(self.tokens, self.token_log_probabilities, strict=True)
        )
        return _render_html_card(
            f"<p>{tokens}</p>Perplexity per word: {self.perplexity:.1f}. Darker is more surprising."
        )


def _render_html_card(content: str) -> str:
    # The classes prevent MathJax from parsing "$5 and $6" as a formula.
    style = "border-left: 3px solid #2b6cb0; padding: 0.2em 0.8em; max-width: 48em"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{content}</div>'
