"""Backend-specific implementations of matrix products, losses and token selection."""
