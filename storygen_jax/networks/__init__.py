"""Flax models that implement `base.Network`. They contain no loss, search or sharding code."""
