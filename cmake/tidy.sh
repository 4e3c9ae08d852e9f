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

# Any change to a header, a schema or a build file checks everything again.
common=$({
  clang-tidy-22 --version
  find .clang-tidy CMakeLists.txt cmake sdk ir cache daemon client plugins tests -type f \
    \( -name '*.h' -o -name '*.capnp' -o -name '*.cmake' -o -name CMakeLists.txt -o -name .clang-tidy \) |
    LC_ALL=C sort | xargs cat
} | sha256sum)
export common

check() {
  local stamp
  stamp=$passed/$({ echo "$common $1"; cat "$1"; } | sha256sum | cut -c1-32)
  [[ -e $stamp ]] && return
  clang-tidy-22 --quiet -p "$build" --vfsoverlay="$build/tidy/overlay.json" \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-error "$1" && touch "$stamp"
}
export -f check

printf '%s\n' "$@" | grep -v '\.h$' | xargs -P "$(nproc)" -n 1 bash -c 'check "$1"' _
echo "clang-tidy: no findings"
