"""Tests that the multitask recipe trains the roles that inference uses."""

import dataclasses

import jax
import numpy as np
import pytest
from fixtures import STORIES, flatten_tree
from multitask_fixtures import MULTITASK, decode_tokens, make_cased_codec

from storygen_jax.config.schema import MultitaskSettings
from storygen_jax.data.multitask import ExampleSampler
from storygen_jax.data.packing import pack_examples
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import encode_beats, encode_stories
from storygen_jax.errors import StorygenError
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.recipes.multitask import MULTITASK_ROLES, make_multitask_stages, make_packed_objective
from storygen_jax.recipes.registry import make_roles
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import init_role_params
from storygen_jax.tokens import EOS

RATE_NAMES = [name for name in vars(MultitaskSettings()) if name.endswith("_rate")]
RECORDS = [
    StoryRecord("Rainy Day", ("Mia walked to school.", *STORIES[1][2:]), "Ben helps Mia."),
    StoryRecord("Lost Cat", STORIES[0][1:], "", ("A cat runs.", "It returns."), (2, 3)),
]


def encode_records(records):
    codec = make_cased_codec()
    return encode_stories(records, "story", codec) | encode_beats(records, codec)


def sample_examples(records=RECORDS, pass_count=1, rate=1.0, **options):
    settings = MultitaskSettings(**dict.fromkeys(RATE_NAMES, rate) | {"no_outline_share": 0} | options)
    sampler = ExampleSampler(settings, make_cased_codec(), 0)
    return list(sampler.sample_examples(encode_records(records * pass_count)))


def group_targets_by_role(examples):
    """Returns, for each role, the columns of each target segment whose example has the role's order."""
    role_names = {(*spec.sources, spec.target): name for name, spec in MULTITASK_ROLES.items()}
    rows_by_role = {name: [] for name in MULTITASK_ROLES}
    for example in examples:
        for index, segment in enumerate(example):
            if segment.is_target:
                row = {column: [*tokens, EOS] for column, tokens, _ in example[: index + 1]}
                rows_by_role[role_names[tuple(row)]].append(row)
    return rows_by_role


def pad_column(column, padding=0):
    return column.to_padded(np.arange(len(column)), len(column) + padding, column.lengths.max() + padding)


@pytest.mark.parametrize("checks_gradient", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_loss_and_gradient_equal_sum_over_inference_roles(checks_gradient):
    codec = make_cased_codec()
    roles = make_roles(MULTITASK, codec)
    params = init_role_params(roles, 0)
    examples = sample_examples(keyword_share=0.5)
    rows_by_role = group_targets_by_role(examples)
    assert all(rows_by_role.values())
    batches = {
        name: {column: pad_column(RaggedArray.from_rows([row[column] for row in rows])) for column in rows[0]}
        for name, rows in rows_by_role.items()
    }
    packed = pack_examples(examples, 160, 0)
    assert 1 < len(packed["tokens"]) < len(examples) / 2
    packed_batch = {name: pad_column(column, padding=1) for name, column in packed.items()}
    objective = make_packed_objective(StageInputs(MULTITASK, roles, codec, {}, {}))

    def compute_packed_loss(params):
        return objective(ModelVariables(params), packed_batch, jax.random.key(0), True)["loss"]

    def compute_separate_loss(params):
        variables = ModelVariables(params)
        return -sum(roles[name].compute_log_probabilities(variables, batches[name]).sum() for name in roles)

    if checks_gradient:
        gradient, _ = jax.jit(jax.grad(compute_packed_loss, has_aux=True))(params)
        expected = jax.jit(jax.grad(compute_separate_loss))(params)
        np.testing.assert_allclose(flatten_tree(gradient), flatten_tree(expected), rtol=1e-3, atol=1e-3)
        return
    loss, token_count = jax.jit(compute_packed_loss)(params)
    assert token_count == sum(np.count_nonzero(batches[name][role.target]) for name, role in roles.items())
    np.testing.assert_allclose(loss, jax.jit(compute_separate_loss)(params), rtol=1e-5)


def test_roles_have_distinct_marker_sequences():
    roles = make_roles(MULTITASK, make_cased_codec())
    assert len({role.network.segment_markers for role in roles.values()}) == len(MULTITASK_ROLES)


def test_infill_examples_are_contiguous_parts_of_their_story():
    story = "".join(RECORDS[0].sentences).replace(" ", "")
    examples = sample_examples(RECORDS[:1], 100, rate=0, infill_rate=1)
    assert len(examples) == 100
    for before, after, gap in examples:
        text = "".join(decode_tokens(segment.tokens) for segment in (before, gap, after))
        assert gap.tokens and text.replace("|", "").replace(" ", "") in story


def test_passage_examples_pair_each_beat_with_passage_and_story_so_far():
    examples = sample_examples(RECORDS[1:], rate=0, passage_rate=1, keyword_share=0)
    first_passage = "Tom had a cat. | It ran away."
    assert [[decode_tokens(segment.tokens) for segment in example[2:]] for example in examples] == [
        ["", "A cat runs.", first_passage],
        [first_passage, "It returns.", "He searched the garden. | Night fell. | She came home hungry."],
    ]


def test_keywords_occur_in_story_and_invented_name_replaces_every_occurrence():
    examples = sample_examples(RECORDS[:1], 20, rate=0, story_rate=1, keyword_share=1, rename_share=1)
    names = set()
    for example in examples:
        _, keywords, outline, story = (decode_tokens(segment.tokens) for segment in example)
        name = story.split()[0]
        names.add(name)
        assert outline == f"Ben helps {name}." and f"Ben saw {name}." in story
        assert keywords and set(keywords.split(", ")) <= set(story.replace(".", "").split())
    assert len(names) > 15 and "Mia" not in names


def test_rates_that_select_no_example_are_rejected():
    settings = dataclasses.replace(MULTITASK, multitask=MultitaskSettings(**dict.fromkeys(RATE_NAMES, 0)))
    examples = encode_records(RECORDS)
    with pytest.raises(StorygenError, match="select no example"):
        make_multitask_stages(StageInputs(settings, {}, make_cased_codec(), examples, examples))
