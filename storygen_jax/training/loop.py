"""The training loop: stage sequencing, validation, early stopping, checkpointing and resumption."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from storygen_jax.common_types import Params
from storygen_jax.config.schema import TrainSettings
from storygen_jax.data.batching import BatchSampler, round_up
from storygen_jax.data.ragged import Examples
from storygen_jax.errors import StorygenError, TrainingInterrupted, require
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runs.checkpoints import CheckpointStore
from storygen_jax.runs.metrics_log import STAGE_START_KEY, MetricsWriter
from storygen_jax.runs.progress import Progress
from storygen_jax.runtime.distributed import all_reduce_max, is_single_process, shard_tree
from storygen_jax.runtime.logging import log_info, make_progress_bar
from storygen_jax.runtime.sharding import make_state_shardings
from storygen_jax.training.optimizers import make_optimizer, make_schedule
from storygen_jax.training.signals import defer_signals
from storygen_jax.training.stage import Metrics, Stage, compute_means
from storygen_jax.training.step import CompiledSteps, TrainState

MAX_CONSECUTIVE_NON_FINITE_STEPS = 10


@dataclass(frozen=True)
class Trainer:
    """Trains a sequence of stages and writes their checkpoints and metrics.

    Attributes:
        run_directory: Output directory. Training resumes from its latest checkpoint, if it has one.
        settings: Optimization, validation and stopping settings.
        seed: Seed for shuffling, dropout and sampling.
        mesh: Device mesh that batches and parameters are sharded over.
        is_fine_tuning: Whether the initial parameters come from a trained model.
        base_params: Frozen parameters under LoRA adapters, which checkpoints omit.
        verify_lock: Called before each save. Raises if another process has taken over `run_directory`.
    """

    run_directory: Path
    settings: TrainSettings
    seed: int
    mesh: Mesh
    is_fine_tuning: bool = False
    base_params: Params | None = None
    verify_lock: Callable[[], None] = lambda: None

    def run_stages(self, stages: Sequence[Stage], initial_params: Params, first_stage_index: int = 0) -> None:
        """Trains the stages in order, starting each from the best parameters of the previous one.

        Args:
            stages: All stages of the recipe.
            initial_params: Parameters to start from if there is no checkpoint.
            first_stage_index: Stage to start from if there is no checkpoint; earlier ones count as trained.

        Raises:
            TrainingInterrupted: On SIGINT or SIGTERM.
        """
        deadline = time.monotonic() + (60 * self.settings.minutes or math.inf)
        with closing(CheckpointStore(self.run_directory)) as checkpoints, defer_signals() as received_signals:
            saved_progress = checkpoints.progress
            progress = Progress(**saved_progress or {"stage": first_stage_index})
            best_params = shard_tree(initial_params, make_state_shardings(self.mesh, initial_params))
            if saved_progress:
                log_info(f"resuming from step {progress.step}")
                best_params = checkpoints.restore_tree("best", best_params)
            resumed_step = progress.step if saved_progress else None
            with closing(MetricsWriter(self.run_directory, resumed_step)) as metrics_writer:
                for index in range(progress.stage, len(stages)):
                    stage = stages[index]
                    if index > progress.stage:
                        progress = Progress(
                            progress.step, index, earlier_stages_unimproved=progress.is_unimproved
                        )
                    is_last_stage = index == len(stages) - 1
                    if progress.ended and not is_last_stage:
                        continue
                    # The remaining stages divide the remaining time in proportion to their length factors.
                    time_fraction = stage.length_factor / sum(other.length_factor for other in stages[index:])
                    timeout_seconds = (deadline - time.monotonic()) * time_fraction
                    runner = _StageRunner(
                        self, stage, progress, best_params, checkpoints, metrics_writer, received_signals
                    )
                    require(
                        is_last_stage or progress.stage_step <= runner.max_steps,
                        f"stage {stage.name} is at step {progress.stage_step}, past the new limit of "
                        f"{runner.max_steps}, which would end it permanently; "
                        "restore the previous train.steps or train.epochs",
                    )
                    best_params = runner.train_stage(timeout_seconds)
            if self.is_fine_tuning and progress.is_unimproved:
                log_info("no validation improved on the --init-from model, so its weights remain the best")


class _StageRunner:
    """Trains one stage, updating `progress` in place."""

    def __init__(
        self,
        trainer: Trainer,
        stage: Stage,
        progress: Progress,
        best_params: Params,
        checkpoints: CheckpointStore,
        metrics_writer: MetricsWriter,
        received_signals: list[int],
    ) -> None:
        settings = trainer.settings
        seed = (trainer.seed, progress.stage)
        self.stage = stage
        self.settings = settings
        self.progress = progress
        self.best_params = best_params
        self.base_params = trainer.base_params
        self.verify_lock = trainer.verify_lock
        self.checkpoints = checkpoints
        self.metrics_writer = metrics_writer
        self.received_signals = received_signals

        story_count = len(next(iter(stage.train.values()))) / stage.rows_per_story
        stories_per_batch = settings.batch_size or int(np.clip(story_count // 32, 8, 96))
        batch_size = math.ceil(stories_per_batch * stage.rows_per_story)
        self.train_batches = BatchSampler(stage.train, batch_size, settings.buckets, seed)
        validation = _limit_rows(
            stage.validation, math.ceil(settings.validation_stories * stage.rows_per_story)
        )
        self.validation_batches = BatchSampler(validation, batch_size, min(settings.buckets, 2), (0,))
        self.is_warm_start = trainer.is_fine_tuning or stage.is_warm_start

        step_limits = {
            "steps": settings.steps,
            "epochs": settings.epochs * self.train_batches.steps_per_epoch,
        }
        self.step_limits = {
            name: max(round(limit * stage.length_factor), 1) for name, limit in step_limits.items() if limit
        }
        self.max_steps = min(self.step_limits.values())
        peak_learning_rate = (
            settings.learning_rate
            * stage.rate_factor
            * (settings.finetune_factor if trainer.is_fine_tuning else 1)
        )
        self.schedule = make_schedule(settings, peak_learning_rate, self.max_steps)
        optimizer = make_optimizer(settings, self.schedule)
        self.compiled_steps = CompiledSteps(
            stage, optimizer, settings, trainer.mesh, seed, best_params, self.base_params
        )
        self.consecutive_non_finite_steps = 0
        self.is_timed_out = False

    def train_stage(self, timeout_seconds: float) -> Params:
        """Trains until the step limit, early stopping or the timeout, and returns the best parameters.

        An unfinished stage takes at least one step whatever `timeout_seconds` is, so the run can be decoded.
        """
        progress = self.progress
        deadline = time.monotonic() + timeout_seconds
        if self._is_stage_finished():
            log_info(f"{self.stage.name} has nothing left to train: {self._describe_reached_limits()}")
            return self.best_params
        state = self.compiled_steps.init_state(self.best_params)
        if progress.stage_step:
            latest_params = self.checkpoints.restore_tree("latest", state.params)
            optimizer_tree = self.checkpoints.restore_tree("optimizer", _get_optimizer_tree(state))
            state = TrainState(latest_params, **optimizer_tree)
        elif self.is_warm_start or self.settings.validate_at_start:
            self._validate_initial_params()
        validation_interval = self.settings.validate_every or self.train_batches.steps_per_epoch
        with make_progress_bar(
            self.stage.name, self.max_steps, initial=progress.stage_step, unit="step"
        ) as progress_bar:
            while not self._is_stage_finished():
                next_log_step = round_up(progress.stage_step + 1, self.settings.log_every)
                next_validation_step = round_up(progress.stage_step + 1, validation_interval)
                end_step = min(next_log_step, next_validation_step, self.max_steps)
                state = self._train_until_step(end_step, deadline, state, progress_bar)
                should_validate = (
                    progress.stage_step in (next_validation_step, self.max_steps) or self.is_timed_out
                )
                if should_validate:
                    self._validate_and_update_best(state)
                signal_number = all_reduce_max(self.received_signals[0] if self.received_signals else 0)
                if should_validate or signal_number:
                    self._save_checkpoint(state)
                if signal_number:
                    # Validate after saving, because a preempted machine may not outlast the validation.
                    if not should_validate:
                        self._validate_interrupted_step(state)
                    raise TrainingInterrupted(signal_number, f"stopped and saved at step {progress.step}")
        if progress.stage_step < self.max_steps:
            reason = (
                "time limit reached (train.minutes)"
                if self.is_timed_out
                else f"no improvement in {self.settings.patience} validations (train.patience)"
            )
            log_info(f"{self.stage.name} stopped early: {reason}")
        return self.best_params

    def _describe_reached_limits(self) -> str:
        """Names every setting that prevents another step, with its value."""
        progress = self.progress
        names = [name for name, limit in self.step_limits.items() if progress.stage_step >= limit]
        if self._should_stop_early():
            names.append("patience")
        limits = " and ".join(f"train.{name}={getattr(self.settings, name)}" for name in names)
        return f"its {progress.stage_step} steps reached {limits}; increase each named limit to continue"

    def _validate_initial_params(self) -> None:
        # Extra metrics decode text, and serve only to select among trained parameters.
        values = self._evaluate_params(self.best_params, with_extra_metrics=self.is_warm_start)
        if self.is_warm_start:
            # The initial parameters remain the best until training improves on them. Early stopping ignores
            # their loss, because a high learning rate can raise the loss before lowering it.
            self.progress.starting_loss = self._get_selection_loss(values)
        if self.settings.validate_at_start:
            self._log_validation(self.best_params, values | {STAGE_START_KEY: 1})

    def _validate_interrupted_step(self, state: TrainState) -> None:
        """Validates `state` for inference only. Updating `progress` would change the resumed run's result."""
        selection_loss = self._get_selection_loss(self._evaluate_params(state.evaluation_params))
        is_best = self.progress.is_improvement(selection_loss)
        self.checkpoints.save_final_validation(self.progress.step, selection_loss, is_best)

    def _save_checkpoint(self, state: TrainState) -> None:
        self.verify_lock()
        has_validated = self.is_warm_start or self.progress.best_loss is not None
        best_params = self.best_params if has_validated else state.evaluation_params
        trees = {"best": best_params, "latest": state.params, "optimizer": _get_optimizer_tree(state)}
        self.progress.ended = self._is_stage_finished() and not self.is_timed_out
        self.progress.timed_out = self.is_timed_out
        self.metrics_writer.upload_logs()
        self.checkpoints.save_checkpoint(self.progress.step, dataclasses.asdict(self.progress), **trees)

    def _should_stop_early(self) -> bool:
        return 0 < self.settings.patience <= self.progress.validations_since_best

    def _is_stage_finished(self) -> bool:
        return self._should_stop_early() or self.is_timed_out or self.progress.stage_step >= self.max_steps

    def _train_until_step(
        self, end_step: int, deadline: float, state: TrainState, progress_bar: tqdm
    ) -> TrainState:
        """Trains until `end_step`, `deadline` or a signal, and logs one record for those steps."""
        progress = self.progress
        start_time = time.perf_counter()
        step_metrics: list[Metrics] = []
        for step in range(progress.stage_step, end_step):
            state, metrics = self.compiled_steps.run_train_step(
                state, self.train_batches.get_batch(step), step
            )
            # Fetch the previous step's metrics, so the device has work queued while the host blocks.
            if step_metrics:
                step_metrics[-1] = self._check_finite_metrics(step_metrics[-1])
            step_metrics.append(metrics)
            progress_bar.update()
            self.is_timed_out = time.monotonic() > deadline
            # Multiple processes must stop at the same step, so they synchronize only at `end_step`.
            if is_single_process() and (self.is_timed_out or self.received_signals):
                break
        self.is_timed_out = bool(all_reduce_max(self.is_timed_out))
        step_metrics[-1] = self._check_finite_metrics(step_metrics[-1])
        progress.step += len(step_metrics)
        progress.stage_step += len(step_metrics)

        metrics = _sum_metrics(step_metrics)
        values = compute_means(metrics) | {
            "non_finite": float(metrics["non_finite"].sum),
            "learning_rate": float(self.schedule(progress.stage_step - 1)),
            "tokens_per_second": float(metrics["nll"].weight) / (time.perf_counter() - start_time),
        }
        self.metrics_writer.write_record(progress.step, self.stage.name, "train", values)
        throughput = f"{values['tokens_per_second']:,.0f} tokens/s"
        progress_bar.set_postfix_str(f"loss {values.get('loss', math.nan):.3f}, {throughput}", refresh=False)
        return state

    def _check_finite_metrics(self, metrics: Metrics) -> Metrics:
        """Returns one step's `metrics` on the host. Raises after too many consecutive non-finite steps."""
        metrics = jax.device_get(metrics)
        if metrics["non_finite"].sum:
            self.consecutive_non_finite_steps += 1
        else:
            self.consecutive_non_finite_steps = 0
        if self.consecutive_non_finite_steps >= MAX_CONSECUTIVE_NON_FINITE_STEPS:
            raise self._make_divergence_error(f"{MAX_CONSECUTIVE_NON_FINITE_STEPS} consecutive steps")
        return metrics

    def _evaluate_params(self, params: Params, with_extra_metrics: bool = True) -> dict[str, float]:
        """Computes, logs and returns the validation metrics of `params`."""
        batch_metrics = (
            self.compiled_steps.run_validation_step(params, batch, index)
            for index, batch in enumerate(self.validation_batches)
        )
        values = compute_means(_sum_metrics(batch_metrics))
        if not math.isfinite(values["loss"]):
            raise self._make_divergence_error("validation")
        nll = values.pop("nll")
        if self.stage.perplexity_name:
            values[self.stage.perplexity_name] = math.exp(min(nll, 700))
        if with_extra_metrics and self.stage.compute_extra_metrics:
            values |= self.stage.compute_extra_metrics(ModelVariables(params, self.base_params))
        summary = ", ".join(f"{name} {value:.3f}" for name, value in values.items())
        log_info(f"{self.stage.name} step {self.progress.stage_step} validation: {summary}")
        return values

    def _get_selection_loss(self, values: dict[str, float]) -> float:
        if not self.stage.metric_to_maximize:
            return values["loss"]
        return self.stage.tiebreak_loss_weight * values["loss"] - values[self.stage.metric_to_maximize]

    def _validate_and_update_best(self, state: TrainState) -> None:
        progress = self.progress
        params = state.evaluation_params
        values = self._evaluate_params(params)
        selection_loss = self._get_selection_loss(values)
        if progress.is_improvement(selection_loss):
            # Copy, because the next training step donates `state`.
            self.best_params = jax.tree.map(
                lambda array: jax.device_put(array, array.sharding, may_alias=False), params
            )
        progress.validations_since_best += 1
        if progress.best_loss is None or selection_loss < progress.best_loss:
            progress.best_loss = selection_loss
            progress.validations_since_best = 0
        self._log_validation(params, values)

    def _log_validation(self, params: Params, values: dict[str, float]) -> None:
        progress = self.progress
        sample_logger = self.stage.sample_logger
        texts = sample_logger(ModelVariables(params, self.base_params), values) if sample_logger else {}
        values |= {
            "since_best": progress.validations_since_best,
            "ends_stage": int(self._is_stage_finished()),
        }
        self.metrics_writer.write_record(progress.step, self.stage.name, "validation", {**values, **texts})
        for name, lines in texts.items():
            for line in lines:
                log_info(f"  {name}: {line}")

    def _make_divergence_error(self, location: str) -> StorygenError:
        return StorygenError(
            f"stage {self.stage.name} diverged: non-finite loss or gradient in {location}; "
            "train in a new directory with a lower train.learning_rate"
        )


def _get_optimizer_tree(state: TrainState) -> dict[str, object]:
    """Returns the part of `state` that is saved as a checkpoint's "optimizer" item."""
    return {"optimizer": state.optimizer, "average": state.average}


def _sum_metrics(batch_metrics: Iterable[Metrics]) -> Metrics:
    sum_float64 = functools.partial(np.sum, dtype=np.float64)
    return jax.tree.map(lambda *values: sum_float64(values), *jax.device_get(list(batch_metrics)))


def _limit_rows(examples: Examples, max_rows: int) -> Examples:
    """Returns the first `max_rows` rows, or all rows if `max_rows` is 0."""
    return {name: column.take_first(max_rows) if max_rows else column for name, column in examples.items()}
