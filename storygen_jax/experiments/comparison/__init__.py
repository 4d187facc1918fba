"""Compares runs: their settings, metrics over seeds, significance, throughput and curves."""
