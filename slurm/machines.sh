#!/bin/bash
# One run on machines that have no Slurm, and share only a file system:
#
#   slurm/machines.sh gpu1,gpu2,gpu3 [JOB.yaml] [flags]
#
# They need no route to each other, and may come and go: each takes over what the others leave. This folder and
# hpcbatch must have the same paths on all. Set REMOTE to reach them with something else than ssh.
set -euo pipefail

IFS=, read -ra hosts <<<"${1:?name the machines, as in gpu1,gpu2}"
shift
program=$(command -v hpcbatch)
pids=()
for rank in "${!hosts[@]}"; do
    command=$(printf '%q ' "$program" run --node-rank "$rank" --num-nodes "${#hosts[@]}" "$@")
    ${REMOTE:-ssh} "${hosts[rank]}" "cd $(printf %q "$PWD") && $command" </dev/null &
    pids+=($!)
done

# A machine exits with 0 only when the whole run is done, so one is enough.
status=1
for pid in "${pids[@]}"; do
    if wait "$pid"; then status=0; fi
done
exit $status
