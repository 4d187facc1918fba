#!/usr/bin/env bash
# Submits a training job to Slurm, with one process per GPU. The job saves a checkpoint before its time limit,
# and resumes when requeued or resubmitted. Other options before -- are passed to sbatch, as --name=value.
#
#   launch/slurm.sh [--dry-run] [--nodes=1] [--gpus=1] --time=4:00:00 -- \
#       --config=latent --data stories.csv --workdir runs/latent
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

node_count=1
gpus_per_node=1
sbatch_options=(--job-name=storygen --requeue --open-mode=append --signal=TERM@120)
while [[ ${1:---} != -- ]]; do
  case $1 in
    --dry-run) dry_run=true ;;
    --nodes=*) node_count=${1#*=} ;;
    --gpus=*) gpus_per_node=${1#*=} ;;
    --help | [!-]*) exit_with_usage ;;
    *) sbatch_options+=("$1") ;;
  esac
  shift
done
[[ $# -ge 2 ]] || exit_with_usage
[[ $node_count =~ ^[1-9][0-9]*$ && $gpus_per_node =~ ^[1-9][0-9]*$ ]] ||
  exit_with_usage "--nodes and --gpus (per node) must be positive integers, got $node_count and $gpus_per_node"

train_command=(storygen train "${@:2}")
((node_count * gpus_per_node == 1)) || train_command+=(--distributed)
# Slurm 22.05 to 23.02 does not pass sbatch's --cpus-per-task on to srun. The job's shell expands the variable.
# shellcheck disable=SC2016
srun_command='srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} --kill-on-bad-exit=0'
# JAX selects each task's GPU by local rank, so all GPUs of a node must be visible to all its tasks.
exec_command sbatch "--nodes=$node_count" "--gpus-per-node=$gpus_per_node" "--ntasks-per-node=$gpus_per_node" \
  "${sbatch_options[@]}" \
  "--wrap=$srun_command $(quote_arguments env JAX_PLATFORMS=cuda,cpu "${train_command[@]}")"
