"""Finds the stories that exceed a token limit, so that they are skipped instead of stopping a run."""

from storygen_jax.config.fields import MAX_INT32
from storygen_jax.config.schema import MAX_TOKENS, Task
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import encode_beats, encode_stories
from storygen_jax.errors import StorygenError
from storygen_jax.text.codec import Codec

TOKEN_LIMIT_REASON = f"is longer than {MAX_TOKENS:,} tokens"
RESERVED_CONTEXT_TOKENS = 32
"""The part of a base model's context that is left for required words and sampled outlines."""


def may_exceed_token_limit(story: StoryRecord, limit: int = MAX_TOKENS) -> bool:
    """Returns whether `story` is long enough to exceed `limit` tokens with some vocabulary."""
    text = "".join((story.title, story.outline, *story.sentences, *story.beats))
    # At worst, each byte is a token, and so is the boundary after it.
    return 2 * len(text.encode()) > limit


def exceeds_word_limit(story: StoryRecord) -> bool:
    """Returns whether `story` exceeds the limit with every vocabulary, counting its words and sentences."""
    return any(
        sum(text.count(" ") + 2 for text in texts) > MAX_TOKENS or sum(map(len, texts)) > 64 * MAX_TOKENS
        for texts in ([story.title], [story.outline], story.sentences, story.beats)
    )


def describe_exceeded_limit(story: StoryRecord, task: Task, codec: Codec) -> str | None:
    """Returns why `story` is too long for `task` when `codec` encodes it, or None if it fits.

    Each column is limited to `MAX_TOKENS`, and all together to `codec.context_length`.
    """
    context_limit = codec.context_length - RESERVED_CONTEXT_TOKENS if codec.context_length else MAX_INT32
    if not may_exceed_token_limit(story, min(MAX_TOKENS, context_limit)):
        return None
    try:
        columns = encode_stories([story], task, codec)
        encode_beats([story], codec)
    except StorygenError:
        return TOKEN_LIMIT_REASON
    token_count = sum(len(column.values) for column in columns.values() if column.values.dtype.kind == "i")
    if token_count > context_limit:
        return f"does not fit the base model's context length of {codec.context_length:,} tokens"
    return None
