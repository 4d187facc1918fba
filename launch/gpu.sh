#!/usr/bin/env bash
# Trains on the listed NVIDIA GPUs of this host. Unlike plain JAX, it fails instead of falling back to the CPU.
#
#   launch/gpu.sh [--dry-run] 0,1 --config=latent --data stories.csv --workdir runs/latent
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
[[ $# -ge 2 && $1 =~ ^[0-9]+(,[0-9]+)*$ ]] ||
  exit_with_usage "expected comma-separated GPU indices, followed by the options of storygen train"

exec_command env "CUDA_VISIBLE_DEVICES=$1" "JAX_PLATFORMS=cuda,cpu" storygen train "${@:2}"
