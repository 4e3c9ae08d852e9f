#!/bin/sh
# usage: check.sh nvidia|amd|intel [--index N] [--options WORDS]
# Runs SOL's kernels on that device, and writes what it finds to the terminal and to $REPORT, or ./report.txt.
# $SUITE and $BENCHMARK add arguments for sol-conformance and sol-hardware.
set -u
[ $# -ge 1 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -xJf "$here/sol.tar.xz" -C "$work" || exit 1
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$work/sol/lib"

step() {
  printf '\n== %s\n' "$1"
  shift
  "$@" || { echo "FAILED with status $?"; touch "$work/failed"; }
}

{
  echo "SOL $(cat "$here/version"), $(date -u '+%F %R') UTC, $(uname -srm)"
  if [ "$1" = nvidia ] && command -v nvidia-smi >/dev/null; then nvidia-smi --query-gpu=name,driver_version --format=csv,noheader; fi
  step "Conformance" "$work/sol/bin/sol-conformance" "$@" ${SUITE:-}
  step "Networks and benchmark" "$work/sol/bin/sol-hardware" "$@" --networks "$work/networks.json" ${BENCHMARK:-}
  if [ -e "$work/failed" ]; then printf '\nSome checks have failed.\n'; else printf '\nAll checks have passed.\n'; fi
} 2>&1 | tee "${REPORT:-report.txt}"
[ ! -e "$work/failed" ]
