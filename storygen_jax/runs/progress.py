"""The training loop's position in a run."""

from dataclasses import dataclass


@dataclass
class Progress:
    """The loop state saved in each checkpoint. Field names are part of the on-disk format.

    A selection loss is the validation loss, or the negated `Stage.metric_to_maximize` metric.

    Attributes:
        step: Steps completed over all stages.
        stage: Index of the current stage.
        stage_step: Steps completed in the current stage.
        starting_loss: Selection loss of the stage's initial parameters, if they were already trained.
        best_loss: Lowest selection loss reached by training in this stage.
        validations_since_best: Validations since `best_loss` last improved.
        ended: Whether the stage reached its step limit or stopped early. A timeout does not set it.
        timed_out: Whether the stage reached its share of `train.minutes`. A resumed run continues it.
        earlier_stages_unimproved: The value of `is_unimproved` at the end of the previous stage.
    """

    step: int = 0
    stage: int = 0
    stage_step: int = 0
    starting_loss: float | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    ended: bool = False
    timed_out: bool = False
    earlier_stages_unimproved: bool = False

    def is_improvement(self, selection_loss: float) -> bool:
        """Returns whether `selection_loss` is lower than that of the stage's best parameters."""
        return all(loss is None or selection_loss < loss for loss in (self.starting_loss, self.best_loss))

    @property
    def is_unimproved(self) -> bool:
        """Whether the best parameters are still the trained ones that the run started from."""
        return (
            (self.stage == 0 or self.earlier_stages_unimproved)
            and self.starting_loss is not None
            and (self.best_loss is None or self.best_loss >= self.starting_loss)
        )
