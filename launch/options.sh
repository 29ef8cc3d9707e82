# shellcheck shell=bash
# For the scripts that take the arguments of `psgd train`, and act on a few of them. Source this file.

# Bad input ends a script as it ends psgd: one message, and status 2.
refuse() {
    echo "${0##*/}: $1" >&2
    exit 2
}

# option FLAG DEFAULT ARGUMENT...: print the flag's value. As in psgd, the last one counts.
option() {
    local flag=$1 value=$2
    shift 2
    while (($#)); do
        case $1 in
            "$flag") value=${2-} ;;
            "$flag"=*) value=${1#*=} ;;
        esac
        shift
    done
    printf '%s\n' "$value"
}

# whole_option FLAG DEFAULT LEAST ARGUMENT...: likewise, for a whole number.
whole_option() {
    local value
    value=$(option "$1" "$2" "${@:4}")
    if ! [[ $value =~ ^[0-9]{1,9}$ ]] || ((10#$value < $3)); then
        refuse "$1 must be a whole number of at least $3, not '$value'"
    fi
    echo $((10#$value))
}

# with_servers COUNT ARGUMENT...: set the array `arguments` to them, with that number in place of per-host.
with_servers() {
    local word previous='' count=$1
    shift
    arguments=()
    for word; do
        if [[ $previous == --servers ]]; then word=$count; elif [[ $word == --servers=* ]]; then word=--servers=$count; fi
        arguments+=("$word")
        previous=$word
    done
}

# saved_option NAME FOLDER: print an option of the run there, without JSON's quotes and escapes.
saved_option() {
    local value
    value=$(sed -n -e '/^  "options": {/,/^  }/!d' -e 's/,$//' -e "s/^    \"$1\": //p" "$2/config.json")
    if [[ $value == \"* ]]; then value=${value:1:${#value}-2}; elif [[ $value == null ]]; then value=''; fi
    LC_ALL=C.UTF-8 printf %b "${value//\\\"/\"}"
}

# expand_home ARGUMENT...: set the array `arguments` to them, with ~/ spelled out. The shell leaves it in --out=~/a,
# and psgd expands it, so the script would mean another folder than psgd does.
expand_home() {
    local word
    arguments=()
    for word; do
        if [[ $word =~ ^(--[a-z-]+=)?~/(.*) ]]; then word=${BASH_REMATCH[1]}$HOME/${BASH_REMATCH[2]}; fi
        arguments+=("$word")
    done
}

# A name for one run, which no other run on this host has.
run_name=psgd-$(date +%Y%m%d-%H%M%S)-$$

# run_folder ARGUMENT...: print --out. Left to itself, psgd would choose a folder that the script does not know.
run_folder() {
    local out
    out=$(option --out '' "$@")
    [[ $out || " $* " != *" --resume "* ]] || refuse "--resume needs --out, the folder of the run"
    printf '%s\n' "${out:-runs/$run_name}"
}

# is_unfinished FOLDER: whether its run is there, and was killed or interrupted before its end.
is_unfinished() {
    grep -Eqs '^  "status": "(running|interrupted)"' "$1/summary.json"
}

# advise_if_unfinished FOLDER STATUS: say how to go on. After bad input the summary is that of an earlier command.
advise_if_unfinished() {
    if (($2 != 2)) && is_unfinished "$1"; then
        echo "${0##*/}: the run was cut short; to go on from the last checkpoint," \
            "repeat the command with --out $(printf %q "$1") --resume" >&2
    fi
}

# Print the comment that opens the script, if help was asked for.
help_if_asked() {
    local word
    for word; do
        if [[ $word == -h || $word == --help ]]; then
            sed -n -e 1d -e '/^#/!q' -e 's/^# \{0,1\}//p' "$0"
            exit 0
        fi
    done
}

# Set `status` to a child's exit status. A plain `wait` returns early whenever a trap runs.
# shellcheck disable=SC2034
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
    wait "$1" && status=0 || status=$?
}
