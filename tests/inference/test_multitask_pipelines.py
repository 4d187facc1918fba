"""Tests the logic of the multitask pipelines, infilling and summaries on a stub engine."""

import pytest
from multitask_fixtures import StubEngine, decode_tokens

from storygen_jax.config.schema import MAX_SENTENCES, MAX_TOKENS, DecodeSettings
from storygen_jax.data.multitask import MAX_CONTEXT_TOKENS
from storygen_jax.errors import StorygenError
from storygen_jax.inference.infill import fill_gaps
from storygen_jax.inference.pipelines.base import GenerationSettings, Request
from storygen_jax.inference.pipelines.multitask import MultitaskEndingPipeline, MultitaskStoryPipeline
from storygen_jax.inference.prompts import find_missing_words
from storygen_jax.inference.required_words import RETRY_GUIDANCE
from storygen_jax.inference.results import LongStory, Story, Summary
from storygen_jax.inference.summaries import summarize_stories

OUTLINE = "Tom finds his lost cat."


def make_settings(count=1, **decode_options):
    return GenerationSettings(DecodeSettings(), DecodeSettings(**decode_options), count, 0)


def write_stories(engine, settings=None, title="Lost Cat", **fields):
    request = Request(title, **{"outline": OUTLINE, **fields})
    return MultitaskStoryPipeline(engine).generate_results([request], settings or make_settings())[0]


def write_texts(engine, settings=None, **fields):
    return [story.text for story in write_stories(engine, settings, **fields)]


def fill_template(engine, template, count=1):
    return fill_gaps(engine, [template], DecodeSettings(), count, 0)[0]


def test_alternatives_differ_in_planned_outline_and_truncated_outline_is_last():
    engine = StubEngine(
        planner=["Tom was~", "Tom ran.", "Mia fell."],
        generator=lambda call: [f"So {call.get_text('outline')}"],
    )
    assert write_stories(engine, make_settings(2), outline=None) == [
        Story("Lost Cat", "Tom ran.", "So Tom ran."),
        Story("Lost Cat", "Mia fell.", "So Mia fell."),
    ]


def test_generated_outline_and_beat_need_no_word():
    engine = StubEngine(planner=["..."], generator=["!"], passage_generator=["It ran."])
    assert write_texts(engine, outline=None, long=True) == ["It ran."]


@pytest.mark.parametrize(
    ("prefix", "continuation", "expected_forced", "expected_suffix"),
    [
        ("Tom had a cat.", "It ran.", "Tom had a cat. | ", " It ran."),
        ("  Łukasz  had\na “cat” 🐈", "once. | Lukasz ran.", 'Lukasz had a "cat"', " once. Łukasz ran."),
        ("Tom had a ", "cat.", "Tom had a", "cat."),
        ("Tom had a cat", "+fish.", "Tom had a cat", "fish."),
        ("Tom had a cat", "+. | It ran.", "Tom had a cat", ". It ran."),
    ],
)
def test_prefix_is_forced_and_returned_unchanged(prefix, continuation, expected_forced, expected_suffix):
    engine = StubEngine(prefix_planner=[OUTLINE], generator=[continuation])
    assert write_texts(engine, outline=None, prefix=prefix) == [prefix + expected_suffix]
    planner_call, generator_call = engine.calls
    assert planner_call.get_text("context") == expected_forced.removesuffix(" | ")
    assert decode_tokens(generator_call.example.forced_tokens) == expected_forced
    assert generator_call.example.sentence_range == (5, 5)


@pytest.mark.parametrize(("sentence_count", "expected_range"), [(0, (5, 5)), (2, (4, 4)), (10, (7, 7))])
def test_prefix_longer_than_a_story_is_windowed_and_continued(sentence_count, expected_range):
    prefix = "One. Two. Three. Four. Five. Six."
    engine = StubEngine(generator=["Seven."])
    assert write_texts(engine, make_settings(sentences=sentence_count), prefix=prefix) == [f"{prefix} Seven."]
    example = engine.calls[0].example
    assert decode_tokens(example.forced_tokens) == "Four. | Five. | Six. | "
    assert example.sentence_range == expected_range


def test_truncated_story_keeps_whole_sentences_and_logs_note(capsys):
    assert write_texts(StubEngine(generator=["Tom ran. | He fell. | She~"])) == ["Tom ran. He fell."]
    assert "end early, after 2 sentence(s)" in capsys.readouterr().err
    assert write_texts(StubEngine(generator=["Tom ran. | She~", "Mia won."])) == ["Mia won."]


@pytest.mark.parametrize(("role_name", "column"), [("planner", "outline"), ("generator", "story")])
def test_longest_training_text_ends_before_step_limit(role_name, column):
    engine = StubEngine()
    assert engine.get_step_count(role_name, DecodeSettings()) == engine.codec.longest[column] + 1


def test_required_words_match_whole_words_in_any_case():
    text = "Her neighbor's Mother-in-law ate catfish."
    words = ["neighbor", "mother-in-law", "mother", "cat", "ate catfish"]
    assert find_missing_words(words, text) == ["mother", "cat"]


def test_required_word_is_retried_with_growing_guidance_and_new_seeds():
    engine = StubEngine(
        generator=lambda call: ["A cat ran.", *["Soren saw an otter."] * (call.settings.guidance >= 4)]
    )
    assert write_texts(engine, require=["otter", "Søren"]) == ["Søren saw an otter."]
    assert [call.settings.guidance for call in engine.calls] == [0, 2, 4]
    assert len({call.seed for call in engine.calls}) == 3
    assert engine.calls[-1].get_text("keywords") == "otter, Soren"
    assert decode_tokens(engine.calls[-1].example.guidance_tokens) == "otter Soren"


@pytest.mark.parametrize("text", ["The otters ran.", "A cat ran. | An otter~"])
def test_missing_required_word_raises_error(text):
    engine = StubEngine(generator=[text])
    with pytest.raises(StorygenError, match="no output contains all of 'otter'"):
        write_texts(engine, require=["otter"])
    assert len(engine.calls) == 1 + len(RETRY_GUIDANCE)


@pytest.mark.parametrize(
    ("prefix", "continuations", "expected"),
    [
        ("He saw a cat.", ["It ran."], "He saw a cat. It ran."),
        ("He saw a cat", ["+erpillar.", "today."], "He saw a cat today."),
        ("He saw a bob", ["+cat.", "and a cat."], "He saw a bob and a cat."),
    ],
)
def test_required_word_is_checked_together_with_prefix(prefix, continuations, expected):
    assert write_texts(StubEngine(generator=continuations), prefix=prefix, require=["cat"]) == [expected]


def test_retries_do_not_depend_on_other_requests():
    def generate_texts(call):
        return [f"Seed {call.seed} has {'an otter' if call.settings.guidance else 'nothing'}."]

    pipeline = MultitaskStoryPipeline(StubEngine(generator=generate_texts))
    requests = [Request("Cat", OUTLINE), Request("Cat", OUTLINE, require=["otter"]), Request("Cat", OUTLINE)]
    expected = [pipeline.generate_results([request], make_settings())[0] for request in requests]
    assert pipeline.generate_results(requests, make_settings()) == expected


def test_rerank_orders_by_summarizer_penalizes_pasting_and_skips_duplicates():
    token_scores = {"Rain fell.": -0.2, "He found it.": -0.1, "Tom found his lost cat, finding it.": 0.0}
    engine = StubEngine(token_scores.get, generator=[*token_scores, "He found it."])
    assert write_texts(engine, make_settings(3)) == list(token_scores)
    assert write_texts(engine, make_settings(3, rerank=True)) == [
        "He found it.",
        "Rain fell.",
        "Tom found his lost cat, finding it.",
    ]


def test_long_story_writes_each_planned_beat_given_story_so_far():
    engine = StubEngine(
        generator=["Tom ran. | He fell."],
        passage_generator=lambda call: [f"So {call.get_text('outline')} | Oh."],
    )
    passages = ["So Tom ran. Oh.", "So He fell. Oh."]
    assert write_stories(engine, prefix="Night  fell.", long=True) == [
        LongStory(
            "Lost Cat", OUTLINE, " ".join(["Night  fell.", *passages]), ["Tom ran.", "He fell."], passages
        )
    ]
    contexts = [call.get_text("context") for call in engine.calls[1:]]
    assert contexts == ["Night fell.", "Night fell. | So Tom ran. | Oh."]
    assert [call.example.sentence_range for call in engine.calls[1:]] == [(3, 3)] * 2


def test_required_word_goes_to_first_beat_that_contains_it():
    engine = StubEngine(passage_generator=lambda call: [f"See {call.get_text('keywords') or 'it'}."])
    beats = ["Tom ran.", "Rain fell.", "An otter swam."]
    (story,) = write_stories(engine, outline=None, beats=beats, require=["otter", "duck"])
    assert (story.outline, story.beats) == (None, beats)
    assert story.passages == ["See it.", "See duck.", "See otter."]


def test_alternatives_for_given_beats_diverge_at_first_passage():
    engine = StubEngine(passage_generator=["Tom ran.", "Mia fell."])
    texts = write_texts(engine, make_settings(2), outline=None, beats=["One.", "Two."])
    assert texts == ["Tom ran. Tom ran.", "Mia fell. Tom ran."]


def test_story_of_many_beats_exceeds_token_limit_of_one_text():
    engine = StubEngine(passage_generator=[" | ".join(["Zoe quickly fixed the big jukebox again."] * 3)])
    (text,) = write_texts(engine, outline=None, beats=["Tom ran."] * 64)
    assert len(engine.codec.encode([text.split()])) > MAX_TOKENS
    assert MAX_CONTEXT_TOKENS / 2 < len(engine.calls[-1].example.columns["context"]) <= MAX_CONTEXT_TOKENS + 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"title": "Собака"}, "title .* has no usable word: this model reads English"),
        ({"outline": "🙂"}, "outline .* has no usable word"),
        ({"prefix": " "}, "the prefix is empty"),
        ({"require": [" "]}, "the required word is empty"),
        ({"require": [3]}, "the required word must be text"),
        ({"beats": ["Tom ran."]}, "give only one of the two"),
        ({"outline": None, "beats": [""]}, "the beat is empty"),
        ({"outline": None, "beats": ["Go."] * (MAX_SENTENCES + 1)}, "at most 128 beats"),
        ({"prefix": "Tom had a", "long": True}, "must end with a complete sentence"),
    ],
)
def test_invalid_request_is_rejected_before_any_search(fields, message):
    with pytest.raises(StorygenError, match=message):
        write_stories(StubEngine(), **fields)


@pytest.mark.parametrize("keyphrase", ["mother-in-law", "neighbor"])
def test_endings_contain_keyphrase_and_retries_add_no_duplicates(keyphrase):
    engine = StubEngine(
        ending_generator=lambda call: [
            "The mother-lawsuit ended.",
            f"Her {keyphrase} left.",
            *[f"The {keyphrase} won."] * (call.settings.guidance >= 4),
        ]
    )
    request = Request("Her mother-in-law came. She ran to her neighbor's house.", keyphrases=[keyphrase])
    (endings,) = MultitaskEndingPipeline(engine).generate_results([request], make_settings(2))
    assert [ending.text for ending in endings] == [f"Her {keyphrase} left.", f"The {keyphrase} won."]
    assert endings[0].keyphrases == [keyphrase] == [engine.calls[0].get_text("ending_keywords")]


@pytest.mark.parametrize("context", ["🙂🙂", "猫です", "..."])
def test_context_without_usable_word_is_rejected(context):
    with pytest.raises(StorygenError, match="has no usable word"):
        MultitaskEndingPipeline(StubEngine()).generate_results([Request(context)], make_settings())


def test_infill_keeps_template_and_prefers_fill_that_fits_its_gap():
    engine = StubEngine(infiller=["dog~", "It ran.", "cat"])
    template = "Zoë  had a ___. Tom ran.\n_____ He “fell” 🙂"
    (result,) = fill_template(engine, template)
    assert (result.template, result.fills) == (template, ["cat", "It ran."])
    assert result.text == "Zoë  had a cat. Tom ran.\nIt ran. He “fell” 🙂"
    assert [
        (call.get_text("context"), call.get_text("following_text"), call.example.sentence_range)
        for call in engine.calls
    ] == [("Zoe had a", ". | Tom ran.", (1, 1)), ("Zoe had a cat. | Tom ran.", 'He "fell"', (1, 3))]


def test_infill_ranks_by_following_text_and_puts_copies_last():
    engine = StubEngine(
        lambda story: -1.0 if "Rain" in story else 0.0, infiller=["Tom ran.", "Rain began.", "He fell."]
    )
    results = fill_template(engine, "Tom ran. ___ It hurt.", count=3)
    assert [result.fills for result in results] == [["He fell."], ["Rain began."], ["Tom ran."]]


@pytest.mark.parametrize(
    ("template", "message"),
    [("Tom __ ran.", "got 0"), ("a ___ " * 129, "got 129"), ("___", "no usable word")],
)
def test_invalid_template_is_rejected(template, message):
    with pytest.raises(StorygenError, match=message):
        fill_template(StubEngine(), template)


def test_summary_keeps_story_and_spelling_of_names():
    engine = StubEngine(summarizer=["Lukasz wins."])
    text = "Łukasz  ran. He won."
    summaries = summarize_stories(engine, [text] * 2, ["Race", None], DecodeSettings(), 1, 0)
    assert summaries == [[Summary(title, "Łukasz wins.", text)] for title in ("Race", None)]
    assert [call.get_text("title") for call in engine.calls] == ["Race", ""]
    assert engine.calls[0].get_text("story") == "Lukasz ran. | He won."
