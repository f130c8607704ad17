# shellcheck shell=bash
# Sourced by the scripts. BUILD_DIR chooses the build directory.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$(realpath -m "${BUILD_DIR:-$root/build}")

say() { echo "${0##*/}: $*" >&2; }

die() {
    say "$@"
    exit 1
}

# Prints the comment that opens the script, and exits, if $1 asks for help.
offer_help() {
    [[ ${1-} == -h || ${1-} == --help ]] || return 0
    sed -n '2,${/^#/!q; /shellcheck [a-z]*=/d; s/^# \?//p}' "$0"
    exit 0
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output status=0
    output=$("$@" 2>&1) || status=$?
    ((status == 0)) || echo "$output" >&2
    return $status
}

# make_venv NAME PIP_ARGUMENT...: makes $build/venv/NAME, unless it was made with these arguments.
make_venv() {
    local venv=$build/venv/$1
    shift
    [[ -f $venv/made && $(<"$venv/made") == "$*" ]] && return
    say "installing from PyPI into $venv: $*"
    python3 -m venv --clear "$venv" && quietly "$venv/bin/pip" install "$@" &&
        echo "$*" >"$venv/made"
}

project_version() { sed -n "s/^  version: '\(.*\)',$/\1/p" "$root/meson.build"; }

# build_tests [TARGET...]: scripts/build, with the tests turned on if they are not.
build_tests() {
    grep -qs '^build tests/' "$build/build.ninja" || set -- -Dtests=enabled "$@"
    "$root/scripts/build" "$@"
}

# Filters the output of `meson test`, which counts programs, and quotes the counts of a failed one.
# Only those of test_report.py are to be shown.
without_counts() {
    sed -uE '/^(Ok|Expected Fail|Fail|Unexpected Pass|Skipped|Timeout): |^[0-9]+ passed, |^skipped: |^$/d'
}
