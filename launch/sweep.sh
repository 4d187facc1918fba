#!/usr/bin/env bash
# Runs a command once for each combination of config values, each with its own --workdir in DIRECTORY.
# The command is `storygen train` or another launcher. Rerun it to resume. A failed run does not stop the sweep.
# It ends with `storygen compare` on the successful runs, which writes DIRECTORY/comparison.{md,csv,tex,png}.
#
#   launch/sweep.sh [--dry-run] DIRECTORY seed=0,1,2 loss.itf_exponent=0.2,0.4 -- \
#       storygen train --config=seq2seq_itf --data stories.csv
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
[[ $# -ge 4 && $1 != -* ]] || exit_with_usage
output_directory=${1%/}
axes=()
run_directories=()
failure_count=0
shift
while [[ ${1:---} != -- ]]; do
  [[ $1 =~ ^[a-z0-9_.]+=[^,]+(,[^,]+)*$ ]] || exit_with_usage "expected KEY=VALUE,VALUE, got $1"
  axes+=("$1")
  shift
done
[[ $# -ge 2 && ${#axes[@]} -gt 0 ]] || exit_with_usage

# Runs every combination of the remaining axes. Arguments: next axis index, run name prefix, command prefix.
run_combinations() {
  local index=$1
  local name=$2
  local status=0
  local key value values
  shift 2
  if ((index == ${#axes[@]})); then
    run_command "$@" "--workdir=$output_directory/${name#,}" || status=$?
    # A run terminated by SIGINT or SIGTERM ends the sweep.
    ((status != 130 && status != 143)) || exit $status
    if ((status == 0)); then
      run_directories+=("$output_directory/${name#,}")
    else
      failure_count=$((failure_count + 1))
    fi
    return
  fi
  key=${axes[index]%%=*}
  IFS=, read -ra values <<<"${axes[index]#*=}"
  for value in "${values[@]}"; do
    run_combinations $((index + 1)) "$name,$key=${value//\//_}" "$@" "--config.$key=$value"
  done
}

# Compares the successful runs on the data of the training command, which is given as the arguments.
compare_runs() {
  local program=(storygen) options=() previous_arguments=()
  local argument copies_values=false is_queued=false
  for argument; do
    case $argument in
      --data | --validation | --test | --encoding | --column) copies_values=true ;;
      --data=* | --validation=* | --test=* | --encoding=* | --column=*)
        copies_values=false
        options+=("$argument")
        ;;
      -*) copies_values=false ;;
    esac
    if $copies_values; then options+=("$argument"); fi
    case ${argument##*/} in slurm.sh | sbatch) is_queued=true ;; esac
    # Keeps an invocation such as `python -m storygen_jax` or `uv run storygen`.
    if [[ $argument == train && ${previous_arguments[*]:-} =~ storygen(_jax)?$ ]]; then
      program=("${previous_arguments[@]}")
    fi
    previous_arguments+=("$argument")
  done
  set -- "${program[@]}" compare "${run_directories[@]}" "--output=$output_directory" ${options[@]+"${options[@]}"}
  if $is_queued; then
    echo "$0: when the queued jobs have finished, run: $(quote_arguments "$@")" >&2
  else
    run_command "$@"
  fi
}

run_combinations 0 '' "${@:2}"
compare_status=0
((${#run_directories[@]} == 0)) || compare_runs "${@:2}" || compare_status=$?
((failure_count == 0)) || { echo "$0: $failure_count run(s) failed" >&2 && exit 1; }
exit $compare_status
