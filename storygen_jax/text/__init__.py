"""Tokenization, casing, vocabularies, keyphrases and extractive outlines. Imports no JAX."""
