"""Reproduces the papers' tables and figures: training, decoding, scoring and reporting."""
