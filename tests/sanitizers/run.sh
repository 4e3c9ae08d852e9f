#!/usr/bin/env bash
# usage: run.sh fuzz [SECONDS [NAME...]] | threads [--brief | PYTEST-ARGUMENT...]
# It runs inside ./dev, whose build supplies the workers, the plugins and the clients.
set -euo pipefail
root=$(readlink -f "$(dirname "$0")/../..")
cd "$root"
# Named by the clone, so that the build that has it compiled in stays valid.
reports=/tmp/sol-races-$(sha256sum <<<"$EUID $root" | cut -c1-12)
work=$(mktemp -d)
trap 'rm -rf "$work" "$reports"' EXIT

build() {
  local kind=$1 output
  shift
  echo "dev: building with the $kind sanitizers in build/$kind"
  output=$({
    [[ -e build/$kind/build.ninja ]] || cmake -S . -B "build/$kind" -GNinja -DCMAKE_C_COMPILER=clang-22 \
      -DCMAKE_CXX_COMPILER=clang++-22 -DSOL_SANITIZER="$kind" -DSOL_SANITIZER_REPORTS="$reports" \
      -DPython_EXECUTABLE="$(command -v python)"
    cmake --build "build/$kind" --target "$@"
  } 2>&1) || { echo "$output"; return 1; }
}

fuzz_one() {
  local name=$1 length=(-seed=1 -runs=3000)
  ((seconds == 0)) || length=(-max_total_time="$seconds")
  if TMPDIR=$work "$work/sol/bin/fuzz_$name" "${length[@]}" -max_len=32768 -timeout=25 -rss_limit_mb=4096 \
    -artifact_prefix="build/fuzz/$name-" "$work/$name" >"build/fuzz/$name.log" 2>&1; then
    echo "fuzz $name: $(grep -E '^#[0-9]+\s+DONE' "build/fuzz/$name.log"), $(tail -1 "build/fuzz/$name.log")"
  else
    grep -vE '^#[0-9]|NEW_FUNC|^INFO' "build/fuzz/$name.log" | cut -c1-240 | head -60
    return 1
  fi
}

fuzz() {
  export seconds=${1:-0} work
  shift || true
  (($#)) || set -- graph import onnx protocol tensorflow trace
  build fuzz "${@/#/fuzz_}"
  mkdir "$work/sol"
  cp -r build/dev/stage/sol/{bin,lib} build/fuzz/stage/sol/bin "$work/sol"
  chmod -R go-w "$work"
  (
    export SOL_CWD=$work/store SOL_LOG=error PYTHONPATH=tests/support:$PYTHONPATH
    trap 'solctl stop >/dev/null' EXIT
    python tests/sanitizers/seeds.py "$work" "$@"
  )
  export -f fuzz_one
  printf '%s\n' "$@" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz_one "$1"' _
}

threads() {
  build thread sold
  cp -rL build/dev/stage/. "$work"
  cp build/thread/stage/sol/bin/sold "$work/sol/bin"
  rm -rf "$reports"
  mkdir -m 1777 "$reports"
  export PATH=$work/sol/bin:$PATH PYTHONPATH=$work
  local status=0
  if [[ ${1:-} == --brief ]]; then
    # These are in one file, and share nothing.
    pytest -q -n auto --dist=load -m "daemon and not slow and not full" || status=$?
  elif (($#)); then
    pytest -q "$@" || status=$?
  else
    pytest -q -n auto -m "daemon and not full" || status=$?
  fi
  if [[ -n $(ls "$reports") ]]; then
    cat "$reports"/* | head -300
    return 1
  fi
  echo "ThreadSanitizer: no reports"
  return "$status"
}

"$@"
