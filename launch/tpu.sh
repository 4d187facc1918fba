#!/usr/bin/env bash
# Queues a Cloud TPU, sets up every worker, trains, and deletes the TPU. After a preemption it queues
# again and the run resumes, so --workdir must be in a bucket. Keep this script running until it ends.
#
#   launch/tpu.sh [--dry-run] --name=story --zone=us-west4-a --type=v5litepod-16 --runtime=v2-alpha-tpuv5-lite \
#       [--project=P] [--spot] [--restarts=20] [--keep] [--copy=stories.csv ...] -- \
#       --config=latent --data stories.csv --workdir gs://bucket/latent
#
# The workers receive this checkout's HEAD commit, with each --copy file in its root under the same base name.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name=''
zone=''
accelerator_type=''
runtime_version=''
max_restarts=20
max_reconnects=100
keep_tpu=false
location_flags=()
create_flags=()
copy_paths=()
while [[ ${1:---} != -- ]]; do
  case $1 in
    --dry-run) dry_run=true ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --type=*) accelerator_type=${1#*=} ;;
    --runtime=*) runtime_version=${1#*=} ;;
    --project=*) location_flags+=("$1") ;;
    --spot) create_flags+=(--spot) ;;
    --restarts=*) max_restarts=${1#*=} ;;
    --keep) keep_tpu=true ;;
    --copy=*) copy_paths+=("${1#*=}") ;;
    *) exit_with_usage "unknown option $1" ;;
  esac
  shift
done
[[ $# -ge 2 && $name && $zone && $accelerator_type && $runtime_version && $max_restarts =~ ^[0-9]+$ ]] ||
  exit_with_usage
shift
[[ " $* " =~ \ --workdir[=\ ]gs:// ]] ||
  exit_with_usage "--workdir must be a gs:// directory, because local files are deleted with the TPU"
location_flags+=("--zone=$zone")
create_flags+=("--node-id=$name" "--accelerator-type=$accelerator_type" "--runtime-version=$runtime_version")

poll_seconds=${POLL_SECONDS:-30}
staging_directory=$(mktemp -d)
is_queued=false
child_pid=''

# Runs the command in the background, because bash defers traps until a foreground command exits.
run_interruptibly() {
  local status=0
  exec_command "$@" <&0 &
  child_pid=$!
  wait "$child_pid" || status=$?
  child_pid=''
  return $status
}
run_queue_command() { run_command gcloud compute tpus queued-resources "$1" "$name" "${location_flags[@]}" "${@:2}"; }
get_tpu_state() { run_queue_command describe '--format=value(state.state)'; }
run_on_workers() {
  run_interruptibly gcloud compute tpus tpu-vm ssh "$name" "${location_flags[@]}" --worker=all \
    --ssh-flag=-oServerAliveInterval=30 "--command=$1"
}

# Polls until the TPU state matches the regular expression $1, and stores the state in $state.
wait_for_tpu_state() {
  local failure_count=0
  state=ACTIVE
  until $dry_run; do
    if state=$(get_tpu_state); then
      failure_count=0
      [[ ! $state =~ $1 ]] || return 0
    elif ((++failure_count == 10)); then
      echo "$0: failed to query the state of $name $failure_count times in a row" >&2
      exit 1
    fi
    run_interruptibly sleep "$poll_seconds"
  done
}

# A TPU cannot be deleted while it is being provisioned or suspended.
delete_tpu() {
  local attempt_count
  $is_queued || return 0
  is_queued=false
  for ((attempt_count = 0; attempt_count < 40; attempt_count++)); do
    if run_queue_command delete --force --quiet; then return 0; fi
    if [[ $(get_tpu_state 2>&1) == *NOT_FOUND* ]]; then return 0; fi
    sleep "$poll_seconds"
  done
  echo "$0: $name was NOT deleted and may still be billed. Run:" \
    "$(dry_run=true run_queue_command delete --force)" >&2
  exit 1
}
trap '[[ -z $child_pid ]] || kill "$child_pid" || true; rm -rf "$staging_directory"; $keep_tpu || delete_tpu' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

# Upload a single archive, because scp would parse a colon in a file name as a host separator.
mkdir "$staging_directory/storygen"
git -C "$(dirname "$0")/.." archive HEAD | tar -x -C "$staging_directory/storygen"
for file in ${copy_paths[@]+"${copy_paths[@]}"}; do
  cp -RL -- "${file%/}" "$staging_directory/storygen/"
done
tar -czf "$staging_directory/storygen.tar.gz" -C "$staging_directory" storygen

# Check the input paths and the config before a TPU is allocated.
option=''
for argument; do
  [[ $argument != --* ]] || option=${argument%%=*}
  file=${argument#--*=}
  case $option=$file in
    *=--* | *=gs://* | *=hf:* | --init-from=bundled | --init-from=large) ;;
    --data=* | --validation=* | --test=* | --triples=* | --compressions=* | --word-vectors=* | --baseline=* | \
      --base=* | --judge=* | --init-from=* | --reuse-from=*)
      [[ -e $staging_directory/storygen/$file ]] ||
        exit_with_usage "$file will not exist on the workers; add it with --copy and refer to it by its base name"
      ;;
  esac
done
$dry_run || command -v storygen >/dev/null ||
  exit_with_usage "storygen is not on PATH; activate its environment, which validates the config"
(cd "$staging_directory/storygen" && run_command env "PYTHONPATH=$PWD" storygen train "$@" --dry-run)

# TPU images have an older Python, so uv installs the version in .python-version.
install_command='tar -xzf storygen.tar.gz && cd storygen && python3 -m pip install -q --target .uv uv &&
  .uv/bin/uv venv -q --clear && .uv/bin/uv pip install -q -c requirements.txt ".[tpu]"'
train_command="cd storygen && $(quote_arguments launch/tpu_worker.sh env JAX_PLATFORMS=tpu,cpu \
  .venv/bin/storygen train "$@" --distributed)"
status_command='if grep -qsvx 0 storygen/train.status; then echo training-failed; else echo training-ok; fi'

# Starts training and follows its log, reconnecting while the TPU is active and no worker has failed.
# gcloud's exit status does not distinguish a lost connection from a failed command, so this asks the workers.
follow_training() {
  local reconnect_count worker_statuses
  for ((reconnect_count = 0; reconnect_count <= max_reconnects; reconnect_count++)); do
    if run_on_workers "$train_command"; then return 0; fi
    run_interruptibly sleep "$poll_seconds"
    wait_for_tpu_state .
    [[ $state == ACTIVE ]] || return 1
    if run_on_workers "$status_command" >"$staging_directory/statuses"; then
      worker_statuses=$(<"$staging_directory/statuses")
      [[ $worker_statuses == *training-ok* && $worker_statuses != *training-failed* ]] || return 1
    fi
    echo "$0: lost the connection to $name; reconnecting" >&2
  done
  return 1
}

set_up_and_train() {
  wait_for_tpu_state '^(ACTIVE|FAILED|SUSPENDED)$'
  [[ $state == ACTIVE ]] &&
    run_interruptibly gcloud compute tpus tpu-vm scp "$staging_directory/storygen.tar.gz" "$name:" \
      "${location_flags[@]}" --worker=all &&
    run_on_workers "$install_command" &&
    follow_training
}

# Reject an existing TPU, so that this script deletes only resources that it created.
if ! $dry_run; then
  state=$(get_tpu_state 2>&1) && exit_with_usage "TPU $name already exists; set a different --name"
  [[ $state == *NOT_FOUND* ]] || { echo "$state" >&2 && exit 1; }
fi
for ((restart_count = 0; ; restart_count++)); do
  is_queued=true
  run_queue_command create "${create_flags[@]}"
  if set_up_and_train; then exit 0; fi
  if [[ $state == ACTIVE ]]; then
    # The queued resource reports a preemption with a delay.
    run_interruptibly sleep $((4 * poll_seconds))
    wait_for_tpu_state .
  fi
  if [[ $state != SUSPEND* ]] || ((restart_count >= max_restarts)); then
    echo "$0: stopping after $restart_count restart(s); the TPU is $state" >&2
    exit 1
  fi
  echo "$0: preempted; queueing again" >&2
  delete_tpu
done
