"""Locating, validating and converting pretrained Hugging Face models."""
