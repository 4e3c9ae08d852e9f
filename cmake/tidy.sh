#!/usr/bin/env bash
# usage: tidy.sh BUILD CACHE SOURCE...
# Runs clang-tidy on each translation unit, unless it has passed before with the same contents and headers.
set -euo pipefail
build=$(realpath "$1") passed=$2
export build passed
shift 2
mkdir -p "$passed" "$build/tidy"

# Two operators in Cap'n Proto 0.9 are ambiguous in C++20. GCC lets them pass and Clang does not, so it reads a copy.
sed '/^inline bool operator[!=]=(const char\* a, const Text::Builder& b)/d' \
  "$(pkg-config --variable=includedir capnp)/capnp/blob.h" >"$build/tidy/blob.h"
cat >"$build/tidy/overlay.json" <<EOF
{"version": 0, "use-external-names": false, "roots": [{"type": "file",
  "name": "$(pkg-config --variable=includedir capnp)/capnp/blob.h", "external-contents": "$build/tidy/blob.h"}]}
EOF

check() {
  [[ -e $passed/$1 ]] && return
  clang-tidy-22 --quiet -p "$build" --vfsoverlay="$build/tidy/overlay.json" \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-error "$2" && touch "$passed/$1"
}
export -f check

python3 "$(dirname "$0")/tidy_keys.py" "$build" "$@" | xargs -P "$(nproc)" -n 2 bash -c 'check "$1" "$2"' _
echo "clang-tidy: no findings"
