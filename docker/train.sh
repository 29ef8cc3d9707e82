#!/usr/bin/env bash
# usage: docker/train.sh PROBLEM [options of psgd train]
#
# Train in a server container and --workers worker containers, and remove them afterwards.
# The default is 4 workers, or on --resume as many as the run had.
# --servers S adds a container for each further server. With --servers per-host, each container has a server and a worker.
# The containers can read the current folder and the paths that the arguments name. Only the run folder is writable.
#
#   PSGD_IMAGE    an image to use as it is (default: build this checkout)
#   PSGD_BASE     the base image of that build
#   PSGD_WHEELS   the folder of wheels in the checkout, for a build without a network (default: docker/wheels)

# shellcheck disable=SC2317  # it does not follow traps
set -euo pipefail
checkout=$(CDPATH='' cd "$(dirname "$0")/.." && pwd)
# shellcheck source-path=SCRIPTDIR source=../launch/options.sh
source "$checkout/launch/options.sh"

help_if_asked "$@"
[[ $# -gt 0 && $1 != -* ]] || refuse "give the problem first; see --help"
expand_home "$@"
set -- "${arguments[@]}"
out=$(run_folder "$@")
set -- "$1" --out "$out" "${@:2}"

# psgd takes these from the run by itself, but they decide which containers and mounts there are.
remembered=()
if [[ " $* " == *" --resume "* && -r $out/config.json ]]; then
    for name in workers servers data test_data rule worker_time; do
        value=$(saved_option "$name" "$out")
        [[ -z $value ]] || remembered+=("--${name//_/-}" "$value")
    done
    [[ $(saved_option simulate "$out") != true ]] || remembered+=(--workers 1 --servers 1) # its workers need no containers
fi
PSGD_WORKERS=$(whole_option --workers 4 1 ${remembered[@]+"${remembered[@]}"} "$@")
# Compose calls every container but rank 0's a worker.
if [[ $(option --servers '' "$@") == per-host ]]; then
    ((--PSGD_WORKERS)) || refuse "--servers per-host needs at least 2 workers"
else
    servers=$(whole_option --servers 1 1 ${remembered[@]+"${remembered[@]}"} "$@")
    PSGD_WORKERS=$((PSGD_WORKERS + servers - 1))
fi
restarts=$(whole_option --restarts 0 0 "$@")
((restarts == 0)) || refuse "containers are not restarted; repeat the command with --out and --resume"
cd -P .
[[ $PWD != / ]] || refuse "run this from a folder other than /, which cannot be mounted"
docker compose version >/dev/null 2>&1 || refuse "this needs Docker, with its compose plugin"

# The containers run as the caller. For root they run as nobody.
owner=$(id -u):$(id -g)
[[ $owner != 0:* ]] || owner=${SUDO_UID:-0}:${SUDO_GID:-0}
PSGD_USER=$owner
[[ $owner != 0:* ]] || PSGD_USER=65534:65534
export PSGD_WORKERS PSGD_USER

absolute() {
    if [[ -d $1 ]]; then
        (CDPATH='' cd -- "$1" && pwd)
    else
        echo "$(absolute "$(dirname -- "$1")")/$(basename -- "$1")"
    fi
}

# As a YAML string in which compose finds no variable.
quoted() {
    printf "'%s'" "$(printf %s "$1" | sed -e "s/'/''/g" -e 's/\$/$$/g')"
}

# Each path keeps its name in the containers, so the run can be replayed and resumed outside them.
bind() {
    echo "      - {type: bind, source: $(quoted "$1"), target: $(quoted "$1"), read_only: $2, bind: {create_host_path: false}}"
}

# The paths that the run reads. One that does not exist is left for psgd to complain of.
inputs() {
    local name path paths=("$PWD" "$(option --data '' "$@")" "$(option --test-data '' "$@")")
    for name in "$1" "$(option --rule '' "$@")"; do
        [[ $name != *.py:* ]] || paths+=("$(dirname -- "${name%:*}")") # with the modules beside it
    done
    name=$(option --worker-time '' "$@")
    [[ $name != ledger:* ]] || paths+=("${name#ledger:}")
    for path in "${paths[@]}"; do
        [[ ! -e $path ]] || absolute "$path"
    done | sort -u
}

mounts() {
    local service path groups
    groups=$(id -G "${SUDO_USER:-$(id -u)}" 2>/dev/null | tr ' ' '\n' | sed -e '/^0$/d' -e 's/.*/"&"/' | paste -sd, -) || true
    echo "services:"
    for service in worker server; do
        echo "  $service:"
        echo "    working_dir: $(quoted "$PWD")"
        echo "    group_add: [$groups]"
        echo "    volumes:"
        inputs "$@" | while IFS= read -r path; do
            [[ $service == server && $path == "$out" ]] || bind "$path" true
        done
    done
    bind "$out" false
    echo "    environment: {PSGD_WRAPPED: 'yes'}"
    # A folder that was there already is never lent: the server becomes its owner, as under plain compose.
    [[ $(id -u) != 0 || $made ]] || echo "    user: '0:0'"
}

compose() {
    docker compose --progress quiet --project-name "$run_name" --file "$checkout/docker/compose.yaml" --file "$override" "$@"
}

made='' lent='' override='' started=''
clean_up() {
    trap '' INT TERM HUP
    [[ -z $started ]] || compose down --volumes --remove-orphans --timeout 1 || true
    rm -f "$override"
    [[ -z $lent ]] || find "$out" -user "${PSGD_USER%:*}" -exec chown -h "$owner" {} +
    # A refused run leaves no empty folder.
    while [[ $made && $out == "$made"* ]] && rmdir "$out" 2>/dev/null; do out=${out%/*}; done
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

if [[ -z ${PSGD_IMAGE-} ]]; then
    docker image inspect psgd >/dev/null 2>&1 || echo "${0##*/}: building the image; the first build takes minutes" >&2
    # By its id, since another checkout may take the name meanwhile.
    PSGD_IMAGE=$(docker build --quiet --tag psgd --file "$checkout/docker/Dockerfile" \
        ${PSGD_BASE:+--build-arg "BASE=$PSGD_BASE"} ${PSGD_WHEELS:+--build-arg "WHEELS=$PSGD_WHEELS"} "$checkout") || exit 1
else
    # Compose would build this checkout under a name that it cannot find.
    docker image inspect "$PSGD_IMAGE" >/dev/null 2>&1 || docker pull --quiet "$PSGD_IMAGE" >&2 ||
        refuse "there is no image $PSGD_IMAGE, which PSGD_IMAGE names"
fi
export PSGD_IMAGE

# Docker would make a missing folder itself, but as root.
path=$(absolute "$out")
while [[ ! -e $path ]]; do made=$path path=$(dirname "$path"); done
mkdir -p -- "$out" 2>/dev/null || refuse "--out $out cannot be made"
out=$(absolute "$out")
[[ $out/ == "$made"/* ]] || made='' # as in new/../old
if [[ $(id -u) == 0 && $made ]]; then
    path=$out
    while [[ $path == "$made"* ]]; do
        chown -h "$owner" "$path"
        path=${path%/*}
    done
    if [[ $PSGD_USER != "$owner" ]]; then
        lent=yes
        chown -h "$PSGD_USER" "$out"
    fi
fi
export PSGD_RUNS=$out PSGD_INPUTS=''
override=$(mktemp)
mounts "$1" ${remembered[@]+"${remembered[@]}"} "${@:2}" >"$override"

# In the background, so that a signal is heard at once.
started=yes
run=(compose run --rm --name "$run_name-server")
if [[ -t 0 && -t 1 ]]; then
    "${run[@]}" server "$@" <&0 & # the server gets the terminal, and Ctrl-C with it
else
    set -m # in a group of its own, since compose would leave at Ctrl-C without waiting for the server to save
    "${run[@]}" -T server "$@" </dev/null &
    set +m
fi
job=$!
stopping=''
# Compose may still be making the containers, and removing them meanwhile would miss some.
interrupt() {
    stopping=yes
    while kill -0 "$job" 2>/dev/null && ! docker kill --signal TERM "$run_name-server" >/dev/null 2>&1; do sleep 0.2; done
}
trap interrupt INT TERM HUP
wait_for "$job"
[[ -z $stopping || $status == 0 ]] || status=130
((status != 137)) || echo "${0##*/}: the server's container was killed, by hand or for want of memory" >&2
advise_if_unfinished "$out" "$status"
exit "$status"
