"""Flax layers shared by the networks.

An array's suffix names its axes, here and in all JAX code of the package:

    B  batch size         K  hypotheses per input       V  vocabulary size
    S  source length      T  target length              D  model width
    H  key heads          G  query heads per key head   E  head width
"""
