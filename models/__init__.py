"""Builds the training data of the multitask models. models/train.sh runs every step."""
