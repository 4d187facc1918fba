"""The training loop, which runs `Stage`s and is independent of any recipe."""
