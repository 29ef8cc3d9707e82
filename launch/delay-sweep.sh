#!/usr/bin/env bash
# usage: launch/delay-sweep.sh PROBLEM --out DIR [options] [options of psgd train, each with a value]
#
# How much delay can a problem take? Cross delays with step sizes, and map the result in DIR/report.html.
# Run it again with more values, and only the new cells run.
#
#   --delays 0,1,2   default: 0,1,2,4,8,16,32
#   --lrs 0.1,0.2    default: 0.003,0.01,0.03,0.1,0.3,1.0
#   --seeds 0,1      default: 0,1,2
#   --mode MODE      fixed (default) or uniform: simulate, and impose the delays
#                    simulated or real: take them as --max-delay, for the --workers that you give
#   --processes n    simulated cells at once; default: one for each core
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=options.sh
source "$(dirname "$0")/options.sh"

help_if_asked "$@"
if (($# == 0)) || [[ $1 == -* ]]; then refuse "give a problem first; see --help"; fi
settings=(--set "problem=$1")
shift

out='' delays=0,1,2,4,8,16,32 lrs=0.003,0.01,0.03,0.1,0.3,1.0 seeds=0,1,2 mode=fixed
while (($#)); do
    [[ $1 == --?*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    [[ $1 == --?* && $# -ge 2 && $2 != --* ]] || refuse "expected an option and its value, not '$1'; see --help"
    case $1 in
        --out) out=$2 ;;
        --delays) delays=$2 ;;
        --lrs | --lr) lrs=$2 ;;
        --seeds | --seed) seeds=$2 ;;
        --mode) mode=$2 ;;
        --processes) settings+=("$1" "$2") ;;
        *) settings+=(--set "${1#--}=$2") ;;
    esac
    shift 2
done
[[ $out ]] || refuse "give --out, the folder of the sweep"

# as_list PREFIX VALUES: comma-separated values as a TOML list of texts, which psgd reads as it reads flags.
as_list() { echo "[\"$1${2//,/\",\"$1}\"]"; }

# Delays are studied on the paper's update, which --delay implies, unless an --algorithm is given.
[[ $mode == fixed || $mode == uniform ]] || settings=(--set algorithm=con "${settings[@]}")

case $mode in
    fixed | uniform) settings+=(--set simulate=true --set "grid.delay=$(as_list "$mode:" "$delays")") ;;
    simulated) settings+=(--set simulate=true --set "grid.max_delay=$(as_list '' "$delays")") ;;
    real) settings+=(--set "grid.max_delay=$(as_list '' "$delays")") ;;
    *) refuse "--mode must be fixed, uniform, simulated or real, not '$mode'" ;;
esac

# The README installs into the checkout's .venv, and does not activate it.
psgd=$(command -v psgd || command -v "$(dirname "$0")/../.venv/bin/psgd") ||
    refuse "there is no psgd on PATH or in the checkout's .venv; install it as the README says"

exec "$psgd" sweep /dev/null --out "$out" --report "${settings[@]}" \
    --set "grid.lr=$(as_list '' "$lrs")" --set "grid.seed=$(as_list '' "$seeds")"
