"""The papers' losses, as functions of arrays."""
