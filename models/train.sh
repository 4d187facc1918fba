#!/usr/bin/env bash
# Trains a multitask teacher and its student on one GPU, and exports them to WORKDIR/large and WORKDIR/bundled.
# Usage, from the repository's root: models/train.sh WORKDIR ROCSTORIES_FILE...
set -euo pipefail
workdir=$1
shift

# A labeller learns to summarize from the model-labelled outlines, then labels every other story.
python -m models.corpus labeller "$workdir" --rocstories "$@"
storygen train --config=pretrained_multitask --workdir "$workdir/labeller" \
  --data "$workdir/labeller.jsonl" --validation "$workdir/labeller_validation.jsonl" \
  --config.multitask.{story,ending,infill,prefix}_rate=0 --config.multitask.summary_rate=1 \
  --config.multitask.passes=3 --config.train.batch_size=144 --config.train.buckets=1 \
  --config.train.learning_rate=1.5e-3 --config.train.warmup=10
storygen summarize --model "$workdir/labeller" --input "$workdir/unlabelled.jsonl" --json \
  --beam-size 1 --max-length 35 --precision bfloat16 --batch-tokens 262144 >"$workdir/labels.jsonl"

python -m models.corpus teacher "$workdir" --rocstories "$@"
storygen train --config=pretrained_multitask --workdir "$workdir/teacher" \
  --data "$workdir/corpus.jsonl" --validation "$workdir/validation.jsonl" \
  --config.train.batch_size=64 --config.train.buckets=1 --config.train.steps=2000 \
  --config.train.validate_every=700
storygen export --model "$workdir/teacher" --output "$workdir/large" --precision int8 --keep-names

python -m models.distill stories "$workdir/large" "$workdir/corpus.jsonl" --minutes 10 >"$workdir/stories.jsonl"
python -m models.distill passages "$workdir/large" "$workdir/corpus.jsonl" --minutes 3 >"$workdir/passages.jsonl"
storygen train --config=multitask --workdir "$workdir/student" --validation "$workdir/validation.jsonl" \
  --data "$workdir"/{corpus,corpus,stories,passages}.jsonl \
  --config.multitask.passes=3 --config.train.batch_size=140 --config.train.buckets=1 \
  --config.train.steps=8000 --config.train.validate_every=2000 --config.train.patience=0
storygen export --model "$workdir/student" --output "$workdir/bundled" --precision int8 --keep-names
