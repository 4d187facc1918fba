"""Tests the training loop on a scalar regression whose optimum is the mean of the data."""

import contextlib
import dataclasses
import resource
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from storygen_jax.config.schema import MeshSettings, TrainSettings
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.errors import StorygenError, TrainingInterrupted
from storygen_jax.runs.checkpoints import CheckpointStore, read_latest_checkpoint
from storygen_jax.runs.metrics_log import MetricsWriter, read_metrics
from storygen_jax.runs.progress import Progress
from storygen_jax.runs.run import Run
from storygen_jax.runtime.sharding import make_mesh
from storygen_jax.training.loop import Trainer
from storygen_jax.training.optimizers import make_schedule
from storygen_jax.training.stage import Stage, WeightedSum
from storygen_jax.training.step import CompiledSteps

ONE_DEVICE = MeshSettings(devices=1)
SETTINGS = TrainSettings(
    batch_size=4,
    buckets=1,
    steps=6,
    learning_rate=0.1,
    log_every=1,
    validate_every=2,
    validate_at_start=False,
)


def make_regression_stage(name, noise=0.0, **options):
    def compute_squared_error(variables, batch, key, is_training):
        targets = batch["x"][:, 0]
        error = (
            variables.params[name]["kernel"].mean() - targets + noise * is_training * jax.random.normal(key)
        )
        loss = WeightedSum(jnp.where(targets != 0, error**2, 0).sum(), (targets != 0).sum())
        return {"loss": loss, "nll": loss}

    return Stage(name, compute_squared_error, [name], {}, {}, **options)


def run_training(
    run_directory, stages, train=(1, 2, 3, 4, 5, 6), validation=(3, 4), mesh=ONE_DEVICE, **overrides
):
    train, validation = (
        {"x": RaggedArray.from_rows([[value] for value in values], np.float32)}
        for values in (train, validation)
    )
    settings = dataclasses.replace(SETTINGS, **overrides)
    mesh = make_mesh(mesh)
    run_directory.mkdir(exist_ok=True)
    initial_params = {name: {"kernel": np.zeros((2, 2), "f4")} for name in "ab"}
    stages = [dataclasses.replace(stage, train=train, validation=validation) for stage in stages]
    Trainer(run_directory, settings, 0, mesh).run_stages(stages, initial_params)


def load_kernel_means(run_directory, checkpoint):
    tree = Run(run_directory, None, None, None).load_params(checkpoint)
    return {name: float(params["kernel"].mean()) for name, params in tree.items()}


def read_logged_losses(run_directory, split):
    return [
        (record["step"], record["stage"], record.get("loss"))
        for record in read_metrics(run_directory)
        if record["split"] == split
    ]


@pytest.mark.parametrize(("interrupted_validation", "optimizer"), [(2, "muon"), (4, "adam"), (5, "adam")])
def test_interrupted_run_resumes_to_identical_params_and_logs(
    tmp_path, capsys, interrupted_validation, optimizer
):
    validation_counter = iter(range(1, 99))

    def raise_keyboard_interrupt(variables, values):
        if next(validation_counter) == interrupted_validation:
            raise KeyboardInterrupt
        return {}

    run_training(
        tmp_path / "baseline",
        [make_regression_stage(name, 1.0) for name in "ab"],
        weight_average=0.5,
        optimizer=optimizer,
    )
    stages = [make_regression_stage(name, 1.0, sample_logger=raise_keyboard_interrupt) for name in "ab"]
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "interrupted", stages, weight_average=0.5, optimizer=optimizer)
    run_training(tmp_path / "interrupted", stages, weight_average=0.5, optimizer=optimizer)
    assert f"resuming from step {2 * interrupted_validation - 2}\n" in capsys.readouterr().err
    for checkpoint in ("best", "latest"):
        assert load_kernel_means(tmp_path / "interrupted", checkpoint) == load_kernel_means(
            tmp_path / "baseline", checkpoint
        )
    assert read_logged_losses(tmp_path / "interrupted", "train") == read_logged_losses(
        tmp_path / "baseline", "train"
    )
    assert [step for step, *_ in read_logged_losses(tmp_path / "interrupted", "train")] == list(range(1, 13))


def test_initial_validation_is_logged_once_and_does_not_affect_selection(tmp_path):
    interruptions = [KeyboardInterrupt]

    def interrupt_before_first_checkpoint(variables, values):
        if "starts_stage" not in values and interruptions:
            raise interruptions.pop()
        return {}

    stages = [
        make_regression_stage("a"),
        make_regression_stage("b", sample_logger=interrupt_before_first_checkpoint),
    ]
    options = {"train": [50] * 4, "validation": [-1], "steps": 2, "patience": 1, "validate_at_start": True}
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path, stages, **options)
    run_training(tmp_path, stages, **options)
    final_loss = pytest.approx(1.2**2, abs=1e-3)
    expected_losses = [(0, "a", 1), (2, "a", final_loss), (2, "b", 1), (4, "b", final_loss)]
    assert read_logged_losses(tmp_path, "validation") == expected_losses
    assert load_kernel_means(tmp_path, "best") == pytest.approx({"a": 0.2, "b": 0.2}, abs=1e-3)


def test_loss_breaks_ties_of_the_selection_metric(tmp_path):
    stage = make_regression_stage(
        "a",
        compute_extra_metrics=lambda _: {"bleu4": 0.0},
        metric_to_maximize="bleu4",
        tiebreak_loss_weight=1e-6,
    )
    run_training(tmp_path, [stage], train=[50] * 4, validation=[0.4])
    assert load_kernel_means(tmp_path, "best")["a"] == pytest.approx(0.4, abs=1e-3)


def test_higher_step_limit_extends_only_last_stage(tmp_path):
    for steps in (2, 2, 4):
        run_training(tmp_path, [make_regression_stage("a"), make_regression_stage("b")], steps=steps)
    assert [stage for _, stage, _ in read_logged_losses(tmp_path, "train")] == list("aabbbb")


def test_next_stage_starts_from_best_params_after_early_stopping(tmp_path):
    # Adam adds 0.1 per step, so the parameters reach the validation target of 0.4 at step 4.
    run_training(
        tmp_path,
        [make_regression_stage("a"), make_regression_stage("b", length_factor=0.02)],
        train=[50] * 4,
        validation=[0.4],
        steps=100,
        patience=2,
    )
    assert [step for step, *_ in read_logged_losses(tmp_path, "validation")] == [2, 4, 6, 8, 10]
    assert load_kernel_means(tmp_path, "latest") == pytest.approx({"a": 0.4, "b": 0.2}, abs=1e-3)


def test_best_and_latest_params_differ_when_validation_loss_increases(tmp_path):
    run_training(tmp_path, [make_regression_stage("a")], train=[50] * 4, validation=[0.2])
    assert (
        load_kernel_means(tmp_path, "best")["a"],
        load_kernel_means(tmp_path, "latest")["a"],
    ) == pytest.approx((0.2, 0.6), abs=1e-3)


def test_ema_params_are_validated_and_saved_as_best(tmp_path):
    run_training(tmp_path, [make_regression_stage("a")], train=[50] * 4, steps=2, weight_average=0.1)
    assert load_kernel_means(tmp_path, "best")["a"] == pytest.approx(0.1 * (0.9 * 0.1) + 0.9 * 0.2, abs=1e-4)


def test_non_finite_step_is_skipped_and_counted(tmp_path):
    run_training(tmp_path, [make_regression_stage("a")], train=[50, np.nan], batch_size=1, steps=4)
    assert load_kernel_means(tmp_path, "latest")["a"] == pytest.approx(0.2, abs=1e-3)
    assert sum(record.get("non_finite", 0) for record in read_metrics(tmp_path)) == 2


def test_consecutive_non_finite_steps_raise_error(tmp_path):
    with pytest.raises(StorygenError, match="10 consecutive steps"):
        run_training(tmp_path, [make_regression_stage("a")], train=[np.nan], steps=50, validate_every=50)
    assert not ocp.utils.checkpoint_steps(tmp_path / "checkpoints")


@pytest.mark.parametrize(
    ("schedule", "expected_rates"),
    [
        ("constant", [0.25, 1, 1, 1]),
        ("inverse_sqrt", [0.25, 1, 0.5, 0.2]),
        ("linear", [0.25, 1, 85 / 97, 1 / 97]),
    ],
)
def test_schedule_returns_expected_learning_rates(schedule, expected_rates):
    compute_learning_rate = make_schedule(TrainSettings(schedule=schedule, warmup=4), 1.0, 100)
    np.testing.assert_allclose(
        [compute_learning_rate(step - 1) for step in (1, 4, 16, 100)], expected_rates, rtol=1e-6
    )


def test_run_sharded_over_four_devices_resumes_on_one_device(tmp_path):
    run_training(tmp_path / "baseline", [make_regression_stage("a")])
    run_training(tmp_path / "resharded", [make_regression_stage("a")], mesh=MeshSettings(4, 2), steps=4)
    run_training(tmp_path / "resharded", [make_regression_stage("a")])
    assert load_kernel_means(tmp_path / "resharded", "latest") == pytest.approx(
        load_kernel_means(tmp_path / "baseline", "latest"), abs=1e-6
    )


def test_warm_start_params_remain_best_without_improvement(tmp_path):
    run_training(tmp_path, [make_regression_stage("a", is_warm_start=True)], validation=[-1])
    assert load_kernel_means(tmp_path, "best")["a"] == 0 < load_kernel_means(tmp_path, "latest")["a"]
    assert Progress(**read_latest_checkpoint(tmp_path)[1]).is_unimproved


def test_custom_metric_selects_best_params(tmp_path):
    def compute_closeness(variables):
        return {"closeness": -abs(float(variables.params["a"]["kernel"].mean()) - 0.4)}

    run_training(
        tmp_path,
        [make_regression_stage("a", compute_extra_metrics=compute_closeness, metric_to_maximize="closeness")],
        train=[50] * 4,
        validation=[50],
    )
    assert load_kernel_means(tmp_path, "best")["a"] == pytest.approx(0.4, abs=1e-3)
    assert [record["since_best"] for record in read_metrics(tmp_path) if record["split"] == "validation"] == [
        0,
        0,
        1,
    ]


def test_timeout_trains_every_stage_and_last_stage_resumes(tmp_path, capsys):
    run_training(
        tmp_path, [make_regression_stage("a"), make_regression_stage("b")], train=[50] * 4, minutes=1e-9
    )
    assert load_kernel_means(tmp_path, "best") == pytest.approx({"a": 0.1, "b": 0.1}, abs=1e-3)
    assert "b stopped early: time limit reached" in capsys.readouterr().err
    run_training(tmp_path, [make_regression_stage("a"), make_regression_stage("b")], train=[50] * 4)
    assert [stage for _, stage, _ in read_logged_losses(tmp_path, "train")] == list("abbbbbb")


@pytest.mark.parametrize(
    ("signal_number", "signal_step"), [(signal.SIGTERM, 1), (signal.SIGINT, 6), (signal.SIGTERM, 9)]
)
def test_signal_saves_checkpoint_and_resumed_run_matches_uninterrupted_run(
    tmp_path, monkeypatch, signal_number, signal_step
):
    stages = [make_regression_stage(name, 1.0) for name in "ab"]
    step_counter = iter(range(1, 99))
    original_train_step = CompiledSteps.run_train_step
    run_training(tmp_path / "baseline", stages, log_every=2)

    def run_step_with_signal(*arguments):
        if next(step_counter) == signal_step:
            signal.raise_signal(signal_number)
        return original_train_step(*arguments)

    monkeypatch.setattr(CompiledSteps, "run_train_step", run_step_with_signal)
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    with pytest.raises(TrainingInterrupted, match=f"saved at step {signal_step}$"):
        run_training(tmp_path / "interrupted", stages, log_every=2)
    assert signal.signal(signal_number, previous_handler) is signal.default_int_handler
    assert load_kernel_means(tmp_path / "interrupted", "best")["a"] != 0
    run_training(tmp_path / "interrupted", stages, log_every=2)
    for checkpoint in ("best", "latest"):
        assert load_kernel_means(tmp_path / "interrupted", checkpoint) == load_kernel_means(
            tmp_path / "baseline", checkpoint
        )
    assert read_logged_losses(tmp_path / "interrupted", "validation") == read_logged_losses(
        tmp_path / "baseline", "validation"
    )


@pytest.mark.parametrize(
    ("validation_target", "weight_average", "expected_mean"),
    [(50, 0.0, 0.3), (50, 0.1, 0.289), (0.2, 0.0, 0.2)],
)
def test_interrupted_step_is_validated_without_changing_resumed_run(
    tmp_path, monkeypatch, validation_target, weight_average, expected_mean
):
    stages = [make_regression_stage("a", is_warm_start=True)]
    options = {
        "train": [50] * 4,
        "validation": [validation_target],
        "weight_average": weight_average,
        "steps": 4,
    }
    run_training(tmp_path / "baseline", stages, **options)
    original_train_step = CompiledSteps.run_train_step

    def run_step_with_signal(compiled_steps, state, batch, step):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return original_train_step(compiled_steps, state, batch, step)

    monkeypatch.setattr(CompiledSteps, "run_train_step", run_step_with_signal)
    with pytest.raises(TrainingInterrupted, match="saved at step 3"):
        run_training(tmp_path / "interrupted", stages, **options)
    assert load_kernel_means(tmp_path / "interrupted", "best")["a"] == pytest.approx(expected_mean, abs=1e-3)
    run_training(tmp_path / "interrupted", stages, **options)
    assert (
        read_latest_checkpoint(tmp_path / "interrupted")[1]
        == read_latest_checkpoint(tmp_path / "baseline")[1]
    )
    assert load_kernel_means(tmp_path / "interrupted", "best") == load_kernel_means(
        tmp_path / "baseline", "best"
    )


def test_finished_run_names_the_limits_that_prevent_training(tmp_path, capsys):
    for steps in (2, 4):
        run_training(tmp_path, [make_regression_stage("a")], steps=steps, epochs=1)
    assert "nothing left to train: its 2 steps reached train.epochs=1;" in capsys.readouterr().err


def truncate_array_files(step_directory):
    for file in step_directory.glob("best/**/d/*"):
        file.write_bytes(file.read_bytes()[:9])


def replace_params_with_earlier_step(step_directory):
    shutil.rmtree(step_directory / "best")
    shutil.copytree(step_directory.with_name("2") / "best", step_directory / "best")


def delete_progress_record(step_directory):
    (step_directory / "progress" / "metadata").unlink()


@pytest.mark.parametrize(
    "corrupt_checkpoint", [truncate_array_files, replace_params_with_earlier_step, delete_progress_record]
)
def test_corrupt_checkpoint_falls_back_to_previous_checkpoint(tmp_path, capsys, corrupt_checkpoint):
    run_training(tmp_path / "baseline", [make_regression_stage("a")])
    run_training(tmp_path / "corrupt", [make_regression_stage("a")], steps=4)
    corrupt_checkpoint(tmp_path / "corrupt" / "checkpoints" / "4")
    assert load_kernel_means(tmp_path / "corrupt", "best")["a"] == pytest.approx(0.2, abs=0.01)
    assert "checkpoint 4 of" in capsys.readouterr().err
    run_training(tmp_path / "corrupt", [make_regression_stage("a")])
    assert load_kernel_means(tmp_path / "corrupt", "latest") == load_kernel_means(
        tmp_path / "baseline", "latest"
    )
    assert read_logged_losses(tmp_path / "corrupt", "train") == read_logged_losses(
        tmp_path / "baseline", "train"
    )
    assert len(list((tmp_path / "corrupt").glob("damaged-4-*"))) == 1


def test_run_without_valid_checkpoint_raises_and_keeps_files(tmp_path):
    run_training(tmp_path, [make_regression_stage("a")], steps=2)
    truncate_array_files(tmp_path / "checkpoints" / "2")
    with pytest.raises(StorygenError, match=r"checkpoint 2 of .* is damaged"):
        run_training(tmp_path, [make_regression_stage("a")])
    assert (tmp_path / "checkpoints" / "2").exists() and len(read_logged_losses(tmp_path, "train")) == 2


def test_failed_save_preserves_earlier_checkpoints(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large_array = np.random.default_rng(0).random(2**20)
    with contextlib.closing(CheckpointStore(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save_checkpoint(step, {}, best={"w": large_array[:step]})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
        try:
            with pytest.raises(StorygenError, match=r"could not save step 3 .* too large"):
                checkpoints.save_checkpoint(3, {}, best={"w": large_array})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_latest_checkpoint(tmp_path)[0] == 2 and (tmp_path / "checkpoints" / "1").exists()


def test_early_stopping_ignores_warm_start_score(tmp_path):
    scores = iter([5, 1, 2, 3, 6, 4, 4])
    stage = make_regression_stage(
        "a",
        is_warm_start=True,
        compute_extra_metrics=lambda _: {"score": next(scores)},
        metric_to_maximize="score",
    )
    run_training(tmp_path, [stage], train=[50] * 4, steps=100, patience=2)
    assert load_kernel_means(tmp_path, "best")["a"] == pytest.approx(0.8, abs=0.01)
    assert read_logged_losses(tmp_path, "validation")[-1][0] == 12


def test_changed_step_limit_neither_resumes_finished_stage_nor_truncates_current_stage(tmp_path):
    def run_until_interrupted(run_directory, interrupted_validation):
        validation_counter = iter(range(1, 99))

        def raise_keyboard_interrupt(variables, values):
            if next(validation_counter) == interrupted_validation:
                raise KeyboardInterrupt
            return {}

        with pytest.raises(KeyboardInterrupt):
            run_training(
                run_directory,
                [make_regression_stage(name, sample_logger=raise_keyboard_interrupt) for name in "ab"],
            )
        return run_directory

    between_stages_directory = run_until_interrupted(tmp_path / "between", 4)
    mid_stage_directory = run_until_interrupted(tmp_path / "within", 3)
    run_training(between_stages_directory, [make_regression_stage("a"), make_regression_stage("b")], steps=8)
    assert (
        "".join(stage for _, stage, _ in read_logged_losses(between_stages_directory, "train"))
        == "a" * 6 + "b" * 8
    )
    with pytest.raises(StorygenError, match="a is at step 4, past the new limit of 2"):
        run_training(mid_stage_directory, [make_regression_stage("a"), make_regression_stage("b")], steps=2)


def test_non_consecutive_non_finite_steps_do_not_stop_training(tmp_path):
    run_training(
        tmp_path, [make_regression_stage("a")], train=(1, np.inf), batch_size=1, steps=30, validate_every=30
    )
    assert sum(record.get("non_finite", 0) for record in read_metrics(tmp_path)) == 15


def test_modified_progress_record_invalidates_checkpoint(tmp_path):
    run_training(tmp_path, [make_regression_stage("a")])
    record = tmp_path / "checkpoints" / "6" / "progress" / "metadata"
    record.write_text(record.read_text().replace('"stage_step": 6', '"stage_step": 2'))
    assert read_latest_checkpoint(tmp_path)[0] == 4


def test_metrics_writer_raises_immediately_on_write_failure(tmp_path):
    metrics_writer = MetricsWriter(tmp_path, None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            metrics_writer.write_record(1, "stage", "train", {f"{index}": 0 for index in range(100)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        metrics_writer.close()
