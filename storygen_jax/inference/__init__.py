"""Decoding and scoring with a trained model."""
