#!/bin/sh
# usage: run.sh [OPTION...] [PART...]; --help lists them.
# Unpacks SOL and its checks into $SOL_TRIAL_FOLDER, or /tmp/sol-trial-UID, and runs them with $PYTHON, or python3.
# Once that folder has the libraries, a new sol.tar.xz is enough.
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)
folder=${SOL_TRIAL_FOLDER:-/tmp/sol-trial-$(id -u)}
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' ||
  { echo "run.sh: the pack is for Python 3.12, and $python is not that; set PYTHON" >&2; exit 1; }
mkdir -p "$folder"
[ -O "$folder" ] && [ ! -L "$folder" ] || { echo "run.sh: $folder is not this user's own folder" >&2; exit 1; }
folder=$(cd "$folder" && pwd)

# usage: unpack NAME. A file in its folder says which archive that came from.
unpack() {
  place=$folder/$1
  sum=$(sha256sum <"$here/$1.tar.xz")
  [ "$sum" != "$(cat "$place/unpacked" 2>/dev/null)" ] || return 0
  [ ! -e "$place" ] || [ -e "$place/unpacked" ] || { echo "run.sh: $place is there, and is not the trial's" >&2; exit 1; }
  rm -rf "$place"
  mkdir "$place"
  : >"$place/unpacked"
  "$python" -m tarfile --filter data --extract "$here/$1.tar.xz" "$place"
  echo "$sum" >"$place/unpacked"
}

[ ! -e "$here/libraries.tar.xz" ] || unpack libraries
unpack sol
if ! cmp -s "$folder/sol/libraries.txt" "$folder/libraries/libraries.txt"; then
  echo "run.sh: this sol.tar.xz needs the libraries.tar.xz that was packed with it; put that beside it" >&2
  exit 1
fi
ln -sfn "$folder/libraries/sol_compiler.libs" "$folder/sol/site/sol_compiler.libs"

export PYTHONPATH="$folder/sol/site:$folder/sol/bench" PATH="$folder/sol/site/sol/bin:$PATH" PYTHONUNBUFFERED=1
exec "$python" -m gpu_trial --state "$folder/sol" "$@"
