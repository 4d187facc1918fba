"""Searches until the output contains every required word."""

import dataclasses
from collections.abc import Callable, Sequence

from storygen_jax.config.fields import MAX_INT32
from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example, encode_sentences, encode_words
from storygen_jax.errors import StorygenError
from storygen_jax.inference.engine import Engine, Hypothesis
from storygen_jax.inference.prompts import clean_prompt, find_missing_words
from storygen_jax.text.codec import Codec

RETRY_GUIDANCE = (2.0, 4.0, 6.0, 9.0, 13.0, 20.0)
"""The bonus for required words in each retry. It starts small, because a large one harms grammar."""


def add_required_words(codec: Codec, example: Example, column: str, words: Sequence[str]) -> Example:
    """Returns `example` with `words` in its prompt `column`, and completed whenever they are started."""
    cleaned_words = [clean_prompt(codec, "required word", word) for word in words]
    return dataclasses.replace(
        example,
        columns=example.columns | {column: encode_sentences(column, [", ".join(cleaned_words)], codec)},
        completion_tokens=[*example.completion_tokens, *_encode_required_words(codec, cleaned_words)],
    )


def search_with_required_words(
    engine: Engine,
    role_name: str,
    examples: Sequence[Example],
    required_words: Sequence[Sequence[str]],
    decode_text: Callable[[int, Hypothesis], str],
    settings: DecodeSettings,
    count: int,
    seed: int,
) -> list[list[Hypothesis]]:
    """Runs `Engine.search_hypotheses`, and keeps the hypotheses that contain their required words.

    The prompt usually suffices. An example with fewer than `count` such hypotheses is searched again with
    another seed and a growing bonus for its words.

    Args:
        engine: The model.
        role_name: The role to decode.
        examples: Inputs that `add_required_words` has prepared.
        required_words: The words of each example.
        decode_text: Maps an example's index and a hypothesis to the text that the user would get.
        settings: Decoding settings.
        count: Number of hypotheses that each example should get.
        seed: Sampling seed.

    Raises:
        StorygenError: If no attempt gives an example all its words.
    """
    results: list[list[Hypothesis]] = [[] for _ in examples]

    def collect_hypotheses(indices: Sequence[int], outputs: Sequence[list[Hypothesis]]) -> list[int]:
        """Adds the valid `outputs` to `results`, and returns the indices that need more."""
        for index, hypotheses in zip(indices, outputs, strict=True):
            words = required_words[index]
            earlier_sequences = [hypothesis.tokens for hypothesis in results[index]]
            results[index] += [
                hypothesis
                for hypothesis in hypotheses
                if hypothesis.tokens not in earlier_sequences
                and not (words and find_missing_words(words, decode_text(index, hypothesis)))
            ]
        return [index for index in indices if required_words[index] and len(results[index]) < count]

    outputs = engine.search_hypotheses(role_name, examples, settings, count, seed)
    pending = collect_hypotheses(range(len(examples)), outputs)
    for attempt, guidance in enumerate(RETRY_GUIDANCE, 1):
        guided_examples = [
            dataclasses.replace(
                examples[index], guidance_tokens=_encode_required_words(engine.codec, required_words[index])
            )
            for index in pending
        ]
        guided_settings = dataclasses.replace(settings, guidance=guidance)
        attempt_seed = hash((seed, attempt)) % MAX_INT32
        if pending:
            outputs = engine.search_hypotheses(
                role_name, guided_examples, guided_settings, count, attempt_seed
            )
            pending = collect_hypotheses(pending, outputs)
    for index in pending:
        if not results[index]:
            raise StorygenError(
                f"no output contains all of {', '.join(map(repr, required_words[index]))}; "
                "require fewer words, or raise max_length or samples"
            )
    return results


def _encode_required_words(codec: Codec, words: Sequence[str]) -> list[int]:
    return encode_words(codec, clean_prompt(codec, "required word", " ".join(words)).split()) if words else []
