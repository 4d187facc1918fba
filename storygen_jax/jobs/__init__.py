"""Builds a training job from a config and its input files."""
