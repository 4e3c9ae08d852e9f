#!/usr/bin/env bash
# usage: run.sh [--quick | --full] [PATH | PYTEST-ARGUMENT]...
# It runs inside ./dev. pyproject.toml describes the markers, and CONTRIBUTING.md the tiers.
set -euo pipefail
root=$(readlink -f "$(dirname "$0")/..")

tier=default markers="not full" sources=() arguments=()
for word; do
  case $word in
    --quick) tier=quick markers="not slow and not full" ;;
    --full) tier=full markers="full or not full" ;;
    *_test.cpp) sources+=("$word") ;;
    *) arguments+=("$word") ;;
  esac
done
[[ $tier != full ]] || export SOL_TEST_SHARE=1
[[ $DEV_TOOLCHAIN == debian ]] || markers="($markers) and not debian"

cpp_tests() {
  ctest --test-dir "$root/build/dev" --output-on-failure --no-tests=error --parallel "$(nproc)" "$@" |
    grep -vE '^ *(Start +[0-9]+:|[0-9/]+ Test .* Passed) '
}

cpp_tests_in() {
  local names
  names=$(sed -nE 's/^TEST(_F|_P)?\((\w+), (\w+)\).*/\2\\.\3/p' "$@" | paste -sd'|')
  [[ -n $names ]] || { echo "dev: there are no tests in $*" >&2; exit 2; }
  cpp_tests --tests-regex "(^|/)($names)(/|$)"
}

if ((${#sources[@]} + ${#arguments[@]})); then
  ((${#sources[@]} == 0)) || cpp_tests_in "${sources[@]}"
  ((${#arguments[@]} == 0)) || pytest -q -m "$markers" "${arguments[@]}"
  exit
fi

cd "$root"
# Only the Python tests depend on the release of PyTorch.
if [[ -z ${DEV_PYTORCH:-} ]]; then
  if [[ $tier == quick ]]; then cpp_tests --label-exclude slow; else cpp_tests; fi
fi
# Many slow tests mostly wait, so those get one more process than there are cores.
processes=$(($(nproc) + 1))
[[ $tier != quick ]] || processes=$(nproc)
# The processes share the cores, so their threads must not spin.
# Near the priority of the daemons' workers, no test starves another's compile.
OMP_WAIT_POLICY=PASSIVE nice -n 9 pytest -q -n "$processes" -m "($markers) and not alone"
[[ $tier != quick ]] || exit 0
pytest -q -m "alone and ($markers)"

if [[ $DEV_TOOLCHAIN != debian ]]; then
  echo "dev: the tests of other devices, deployment, the docs and the packages, and the sanitizers, need Debian 12's toolchain, and have not run"
elif [[ -z ${DEV_PYTORCH:-} && $tier == full ]]; then
  tests/sanitizers/run.sh fuzz 0
  tests/sanitizers/run.sh threads
elif [[ -z ${DEV_PYTORCH:-} ]]; then
  tests/sanitizers/run.sh fuzz 0 graph import protocol trace
  tests/sanitizers/run.sh threads --brief
fi
