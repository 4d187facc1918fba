#!/usr/bin/env bash
# Used by tpu.sh on each worker. Runs the command once, in its own session so that it outlives the ssh connection,
# follows its log and exits with its status. A second call in the same directory attaches to the first one's run.
#
#   launch/tpu_worker.sh COMMAND [ARGUMENT ...]
set -euo pipefail

touch train.log
# shellcheck disable=SC2016
setsid flock train.lock bash -c '[[ -s train.status ]] || { "$@"; echo $? >train.status; }' bash "$@" \
  </dev/null >>train.log 2>&1 &
tail --lines=100 --follow --sleep-interval=0.2 --pid=$! train.log
[[ -s train.status ]] || exit 1
exit "$(<train.status)"
