"""The plot-following benchmark: its metric (`__main__.py`) and its inputs.

`premises_*.csv` hold 100 outlines each, and `beats_*.jsonl` hold 15 four-beat plots each. All are
model-written. Tune on the validation files, report on the test files, and train on neither.

Both premise files have the same distribution: 60 everyday and 40 fanciful, 80 in the present tense and 20
in the past tense, 25 with a named character.
"""
