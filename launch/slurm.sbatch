#!/usr/bin/env bash
# usage: sbatch --ntasks=N [--time=…] launch/slurm.sbatch PROBLEM [options of psgd train]
#
# Size the job in any of Slurm's ways, such as --nodes with --ntasks-per-node. One task is the server, or as many as
# --servers says, and the others are workers. With --servers per-host, the first task of every node is a server.
# Shortly before the time limit, or when it is preempted, the run saves itself and the job goes back
# into the queue, to resume from there.
#
#   PSGD_MPIEXEC    the launcher, with options of its own (default: mpiexec)
#   PSGD_REQUEUES   how often the job may requeue itself (default: 50)
#
# Slurm runs a copy of this file from its spool folder, so it sources nothing.
# No size is set here, since an --ntasks in this file would override the user's --ntasks-per-node.
#SBATCH --job-name=psgd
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

# Slurm may set SLURM_NTASKS only for --ntasks, but it always lists each node's tasks, as in 4(x2),3.
tasks=0 nodes=${SLURM_JOB_NUM_NODES:-1}
IFS=, read -ra groups <<<"${SLURM_NTASKS:-${SLURM_TASKS_PER_NODE:-0}}"
for group in "${groups[@]}"; do
    [[ $group =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]] || refuse "cannot read Slurm's number of tasks, '$group'; give --ntasks"
    tasks=$((tasks + BASH_REMATCH[1] * ${BASH_REMATCH[3]:-1}))
done
((tasks >= 2)) || refuse "the job needs at least 2 tasks, for the server and a worker, but has $tasks; \
give sbatch --ntasks=5, or --nodes and --ntasks-per-node"

out='' previous='' per_host='' arguments=()
for word; do
    if [[ $previous == --out ]]; then out=$word; elif [[ $word == --out=* ]]; then out=${word#*=}; fi
    if [[ "$previous=$word" == --servers=per-host || $word == --servers=per-host ]]; then
        per_host=yes word=${word/per-host/$nodes}
    fi
    arguments+=("$word")
    previous=$word
done
set -- ${arguments[@]+"${arguments[@]}"}
[[ $out || " $* " != *" --resume "* ]] || refuse "--resume needs --out, the folder of the run"
psgd=$(command -v psgd) || refuse "there is no psgd on PATH; activate its environment before sbatch"
read -ra mpiexec <<<"${PSGD_MPIEXEC:-mpiexec}"
requeues=${SLURM_RESTART_COUNT:-0}

out=${out:-runs/slurm-$SLURM_JOB_ID} # a requeued job keeps its number
[[ $out != \~/* ]] || out=$HOME/${out#*/}
train=("$psgd" train --out "$out" "$@")
((requeues == 0)) || train+=(--resume)

# Otherwise each rank would hash strings in its own way, and go through a set in its own order.
export PYTHONHASHSEED=${PYTHONHASHSEED:-0}

# Open MPI would tie each rank to one core. Other libraries ignore these.
export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy:-none}
export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}

# The ranks go round the nodes, so that the first ones, which are the servers, lie one on each.
if [[ $per_host ]]; then
    ((tasks % nodes == 0 && tasks > nodes)) || refuse "--servers per-host needs --ntasks-per-node of 2 or more"
    if [[ $("${mpiexec[0]}" --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then mpiexec+=(--map-by node); else mpiexec+=(-ppn 1); fi
fi

# The signal goes to the server itself, since Open MPI's mpiexec would kill it before it has saved.
notes=$(mktemp -d)
trap 'rm -rf "$notes"' EXIT
# shellcheck disable=SC2317
save() {
    kill -TERM "$(cat "$notes/$HOSTNAME" 2>/dev/null || echo "$job")" 2>/dev/null || true
}

# shellcheck disable=SC2016
"${mpiexec[@]}" -n 1 bash -c '[[ -d $0 ]] && echo $$ >"$0/$HOSTNAME"; exec "$@"' "$notes" "${train[@]}" \
    : -n $((tasks - 1)) "${train[@]}" &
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
        exit "$status"
    fi
    echo "slurm.sbatch: giving up after $requeues requeues" >&2
fi
# psgd records every end that it sees coming. After bad input the summary is that of an earlier job.
if ((status != 2)) && grep -Eqs '^  "status": "(running|interrupted)"' "$out/summary.json"; then
    ((status != 0)) || status=1 # Open MPI can report success after losing a node
    echo "slurm.sbatch: a rank was killed or stopped (status $status); to go on from the last checkpoint," \
        "submit again with --out $(printf %q "$out") --resume" >&2
fi
exit "$status"
