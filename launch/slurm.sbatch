#!/usr/bin/env bash
# usage: sbatch [--nodes=… --ntasks=… --time=…] launch/slurm.sbatch PROBLEM [options of psgd train]
#
# One task is the server, and the others are workers. Shortly before the time limit, or when it is preempted,
# the run saves itself and the job goes back into the queue, to resume from there.
#
#   PSGD_MPIEXEC    the launcher, with options of its own (default: mpiexec)
#   PSGD_REQUEUES   how often the job may requeue itself (default: 50)
#
# Slurm runs a copy of this file from its spool folder, so it sources nothing.
#SBATCH --job-name=psgd
#SBATCH --ntasks=5
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

refuse() {
    echo "slurm.sbatch: $1" >&2
    exit 2
}
[[ ${SLURM_JOB_ID-} ]] || refuse "submit this script with sbatch"
((${SLURM_NTASKS:-0} >= 2)) || refuse "--ntasks must be at least 2, for the server and a worker"
[[ " $* " != *" --resume "* || " $* " =~ " --out"[\ =] ]] || refuse "--resume needs --out, the folder of the run"
psgd=$(command -v psgd) || refuse "there is no psgd on PATH; activate its environment before sbatch"
read -ra mpiexec <<<"${PSGD_MPIEXEC:-mpiexec}"
requeues=${SLURM_RESTART_COUNT:-0}

# A requeued job keeps its number. An --out of the user's comes later, and wins.
train=("$psgd" train --out "runs/slurm-$SLURM_JOB_ID" "$@")
((requeues == 0)) || train+=(--resume)

# Open MPI would tie each rank to one core. Other libraries ignore these.
export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy:-none}
export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}

# The signal goes to the server itself, since Open MPI's mpiexec would kill it before it has saved.
notes=$(mktemp -d)
trap 'rm -rf "$notes"' EXIT
# shellcheck disable=SC2317
save() {
    kill -TERM "$(cat "$notes/$HOSTNAME" 2>/dev/null || echo "$job")" 2>/dev/null || true
}

# shellcheck disable=SC2016
"${mpiexec[@]}" -n 1 bash -c '[[ -d $0 ]] && echo $$ >"$0/$HOSTNAME"; exec "$@"' "$notes" "${train[@]}" \
    : -n $((SLURM_NTASKS - 1)) "${train[@]}" &
job=$!
out_of_time=''
trap 'out_of_time=yes; save' USR1
trap save TERM
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # a trap ends a wait early
wait "$job" && status=0 || status=$?

# Not by the status, which Open MPI can give as 0 when Slurm ends its daemons. If the run did finish just now,
# resuming it succeeds at once.
if [[ $out_of_time || $(scontrol show job "$SLURM_JOB_ID") =~ PreemptTime=[0-9] ]]; then
    if ((requeues < ${PSGD_REQUEUES:-50})); then
        echo "slurm.sbatch: requeueing job $SLURM_JOB_ID" >&2
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "slurm.sbatch: giving up after $requeues requeues; submit again with --out and --resume" >&2
    fi
fi
exit "$status"
