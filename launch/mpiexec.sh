#!/usr/bin/env bash
# usage: launch/mpiexec.sh HOSTFILE PROBLEM [options of psgd train]
#
# Train on the hosts of a hostfile, under MPICH or Open MPI. Its lines are HOST, HOST:SLOTS or HOST slots=SLOTS.
# The first slots are the servers', and the others are the workers'.
#
#   --servers S    S servers; with per-host in place of S, the first slot of every host has one
#   --workers N    use only as many slots as N workers and the servers need
#   --restarts n   resume up to n times if a rank is killed (default: 3); this host must see the run folder
#   PSGD_MPIEXEC   the launcher, with options of its own (default: mpiexec)
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=options.sh
source "$(dirname "$0")/options.sh"

help_if_asked "$@"
(($# >= 2)) || refuse "give a hostfile and a problem; see --help"
expand_home "$@"
set -- "${arguments[@]}"
hostfile=$1
shift
[[ -r $hostfile && ! -d $hostfile ]] || refuse "cannot read the hostfile $hostfile"

# The two libraries cannot read each other's hostfiles, but both take a list of HOST:SLOTS.
hosts='' slots=0 names=() firsts='' others=''
entry='^[[:space:]]*([[:alnum:]_][[:alnum:]_.@-]*)((:|[[:space:]]+slots=)([1-9][0-9]*))?[[:space:]]*$'
while IFS= read -r line || [[ $line ]]; do
    line=${line%%#*}
    [[ $line =~ [^[:space:]] ]] || continue
    [[ $line =~ $entry ]] || refuse "$hostfile: expected HOST, HOST:SLOTS or HOST slots=SLOTS, not '$line'"
    hosts+=${hosts:+,}${BASH_REMATCH[1]}:${BASH_REMATCH[4]:-1}
    slots=$((slots + ${BASH_REMATCH[4]:-1}))
    rest=$((${BASH_REMATCH[4]:-1} - 1))
    if [[ " ${names[*]-} " == *" ${BASH_REMATCH[1]} "* ]]; then
        rest=$((rest + 1))
    else
        names+=("${BASH_REMATCH[1]}")
        firsts+=${firsts:+,}${BASH_REMATCH[1]}:1
    fi
    ((rest == 0)) || others+=,${BASH_REMATCH[1]}:$rest
done <"$hostfile"
((slots >= 2)) || refuse "$hostfile needs at least 2 slots, for the server and a worker, but has $slots"

out=$(run_folder "$@")
per_host='' servers=1
[[ " $* " != *" --resume "* || ! -r $out/config.json ]] || servers=$(saved_option servers "$out")
if [[ $(option --servers '' "$@") == per-host ]]; then
    per_host=yes
    with_servers "${#names[@]}" "$@"
    set -- "${arguments[@]}"
fi
servers=$(whole_option --servers "${servers:-1}" 1 "$@")
workers=$(whole_option --workers $((slots > servers ? slots - servers : 1)) 1 "$@")
restarts=$(whole_option --restarts 3 0 "$@")
ranks=$((workers + servers))
((ranks <= slots)) || refuse "$workers workers and the server$( ((servers == 1)) || echo s) need $ranks slots, but $hostfile has $slots"

# Otherwise each rank would hash strings in its own way, and go through a set in its own order.
export PYTHONHASHSEED=${PYTHONHASHSEED:-0}

# By its full path, since a remote shell has not activated this environment.
psgd=$(command -v psgd) || refuse "there is no psgd on PATH; activate its environment"
read -ra mpiexec <<<"${PSGD_MPIEXEC:-mpiexec}"
command -v "${mpiexec[0]}" >/dev/null || refuse "there is no ${mpiexec[0]}; load your site's MPI module"
if [[ $("${mpiexec[0]}" --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then
    # It would tie each rank to one core, and keep the environment to this host.
    [[ ${mpiexec[*]} == *-bind-to* ]] || mpiexec+=(--bind-to none)
    for name in OMP_NUM_THREADS PYTHONHASHSEED PYTHONPATH LD_LIBRARY_PATH; do
        [[ -z ${!name-} ]] || mpiexec+=(-x "$name")
    done
    mpiexec+=(--host "$hosts" ${per_host:+--map-by node})
else
    [[ -z $per_host ]] || hosts=$firsts$others
    mpiexec+=(-hosts "$hosts")
fi

summary_stamp() { date -r "$out/summary.json" +%s.%N 2>/dev/null || true; }

# mpiexec's status does not tell a kill from an error, so ask the run: psgd records every end that it sees coming.
# A summary from before this attempt says nothing, and Open MPI interrupts the ranks that outlive a killed one.
was_killed() {
    [[ $(summary_stamp) != "$stamp_before" ]] && is_unfinished "$out"
}

job='' stopping='' status=0
trap 'stopping=yes; [[ -z $job ]] || kill -TERM "$job" 2>/dev/null || true' INT TERM
while [[ -z $stopping ]]; do
    stamp_before=$(summary_stamp)
    "${mpiexec[@]}" -n "$ranks" "$psgd" train --out "$out" "$@" --restarts 0 &
    job=$!
    wait_for "$job"
    job=''
    if [[ $stopping ]] || ! was_killed; then break; fi
    ((status != 0)) || status=1 # Open MPI can report success after losing a host
    killed="${0##*/}: a rank was killed, or crashed (status $status)"
    if ((restarts-- == 0)); then
        echo "$killed, and no restart is left" >&2
        break
    fi
    echo "$killed; resuming from the last checkpoint" >&2
    set -- "$@" --resume
done
[[ -z $stopping ]] || status=130
advise_if_unfinished "$out" "$status"
exit "$status"
