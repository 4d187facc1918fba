"""User-facing exceptions."""


class StorygenError(ValueError):
    """Invalid input or settings. The CLI prints only the message, so it must state the cause and fix."""


class TrainingInterrupted(KeyboardInterrupt):
    """Raised when a signal interrupts training. The message states what was saved.

    Attributes:
        signal: Number of the received signal.
    """

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def require(condition: object, message: str) -> None:
    """Raises `StorygenError(message)` if `condition` is falsy."""
    if not condition:
        raise StorygenError(message)
