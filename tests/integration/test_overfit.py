"""Tests that every generator config resumes, overfits four stories and generates them after export."""

import shutil

import pytest
from fixtures import STORIES, write_stories

import storygen_jax as sg
from storygen_jax.config.loading import list_packaged_configs

FAST_CONFIGS = ("keyphrase_loss_itf", "direct", "best_ending")
EXPECTED_OUTLINES = {
    "direct": None,
    "hierarchical": None,
    "pretrained_direct": None,
    "planned": "Cat away garden fell hungry",
}
UNSUPERVISED_OUTLINE_CONFIGS = ("latent_no_pretraining", "latent_vi")
OVERFIT_OVERRIDES = {
    "train.batch_size": 4,
    "train.validate_every": 200,
    "joint.length_factor": 0.1,
    "model.dropout": 0,
    "mesh.devices": 1,
}
# Every kind of example must occur for every story, and with the story's own names.
MULTITASK_OVERRIDES = {
    "multitask.passes": 20,
    "multitask.rename_share": 0,
    "multitask.ending_rate": 1,
    "multitask.infill_rate": 0,
    "multitask.summary_rate": 1,
    "multitask.prefix_rate": 0,
    "multitask.keyword_share": 0,
    "train.epochs": 0,
    "train.learning_rate": 1e-2,
}
MULTITASK_CONFIGS = ("multitask", "pretrained_multitask")


@pytest.mark.parametrize(
    ("config", "config_overrides"),
    [
        *(
            pytest.param(
                name,
                MULTITASK_OVERRIDES if name in MULTITASK_CONFIGS else {},
                marks=() if name in FAST_CONFIGS else pytest.mark.slow,
                id=name,
            )
            for name in list_packaged_configs()
            if name != "judge"
        ),
    ],
)
def test_config_overfits_four_stories(config, config_overrides, tmp_path, capsys):
    stories = write_stories(tmp_path / "stories.csv")
    overrides = OVERFIT_OVERRIDES | ({"joint.length_factor": 1} if config == "latent_no_pretraining" else {})
    for steps in (190, 200):
        run = sg.train(
            f"{config}:tiny",
            tmp_path / "run",
            stories,
            validation=stories,
            overrides=overrides | config_overrides | {"train.steps": steps},
        )
    assert "resuming from step" in capsys.readouterr().err
    export = sg.export(run, tmp_path / "export").rename(tmp_path / "moved")
    shutil.rmtree(run)
    model = sg.load(export)
    unguided_options = {
        "beam_size": 2,
        "guidance": 0,
        "surprise": 0,
        "stop_penalty": 0,
        "reuse_penalty": 0,
        "copy_penalty": 0,
        "rerank": False,
    }
    if "ending" in model.tasks:
        endings = model.end([" ".join(story[1:-1]) for story in STORIES], **unguided_options)
        assert [ending.text for ending in endings] == [story[-1] for story in STORIES]
    if model.task == "ending":
        return
    generated = model.write([story[0] for story in STORIES], plan=unguided_options, **unguided_options)
    assert [story.text for story in generated] == [" ".join(story[1:]) for story in STORIES]
    if config_overrides is MULTITASK_OVERRIDES:
        summaries = model.summarize([story.text for story in generated])
        assert [summary.outline for summary in summaries] == [story.outline for story in generated]
    if config in EXPECTED_OUTLINES:
        assert generated[0].outline == EXPECTED_OUTLINES[config]
    elif config == "skeleton":
        for skeleton, sentence in zip(generated[0].outline.split(" / "), STORIES[0][1:], strict=True):
            assert set() < set(skeleton.split()) <= set(sentence.lower().rstrip(".").split())
    elif config not in UNSUPERVISED_OUTLINE_CONFIGS:
        assert all(
            story.outline in reference[1:] for story, reference in zip(generated, STORIES, strict=True)
        )
