# shellcheck shell=bash
# Sourced by ./dev: chooses a toolchain, installs what is missing of it, and sets the environment.
# ./dev sets $root, and $scope to what is to be built: the demo, the product, or all with the tests.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sol-dev

# Prints a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { echo "$output"; return 1; }
}

# Runs a build. It shows one line on a terminal, and a line for each tenth elsewhere, and the rest only if it fails.
with_progress() {
  local log status=0
  log=$(mktemp)
  NINJA_STATUS='step %f of %t ' "$@" 2>&1 | tee "$log" | show_steps || status=$?
  ((status == 0)) || grep -v '^step [0-9]* of' "$log"
  rm "$log"
  return "$status"
}

show_steps() {
  local line pattern='^step ([0-9]+) of ([0-9]{2,}) ' shown=0 drawn=0
  while IFS= read -r line; do
    [[ $line =~ $pattern ]] || continue
    if [[ -t 1 ]]; then
      printf '\rdev: built %d of %d' "${BASH_REMATCH[@]:1}"
      drawn=1
    elif ((10 * BASH_REMATCH[1] / BASH_REMATCH[2] > shown)); then
      shown=$((10 * BASH_REMATCH[1] / BASH_REMATCH[2]))
      printf 'dev: built %d of %d\n' "${BASH_REMATCH[@]:1}"
    fi
  done
  ((drawn == 0)) || echo
}

# The folder that holds what a list in packaging/ names. A changed list gets a new one.
folder_for() { echo "$cache/$1-$({ cat "$root/packaging/$2"; printf %s "${3:-}"; } | sha256sum | cut -c1-8)"; }

wanted_debian_packages() {
  if [[ $scope == demo ]]; then
    grep -vE '^(glslang|libamdhip|libvulkan|libze|opencl|spirv)' "$root/packaging/debian-build.txt"
    echo python3-venv
  else
    cat "$root"/packaging/debian-{build,dev}.txt
  fi
}

missing_debian_packages() {
  local package
  wanted_debian_packages | while read -r package; do
    # Debian has Intel's GPU packages for x86 alone, and Arm needs no cross compiler.
    [[ $(uname -m) == x86_64 || ! $package =~ ^(intel-|libze|g\+\+-aarch64) ]] || continue
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
  done
}

can_install() {
  ((EUID == 0)) || sudo -n true 2>/dev/null || { command -v sudo >/dev/null && [[ " $(id -nG) " == *" sudo "* ]]; }
}

# Sets $toolchain, and for conda-forge's, $reason.
choose_toolchain() {
  toolchain=conda reason="DEV_TOOLCHAIN asks for it"
  case ${DEV_TOOLCHAIN:-} in
    conda) ;;
    debian) toolchain=debian ;;
    "")
      if ! grep -qsx 'PRETTY_NAME="Debian GNU/Linux 12 .*' /etc/os-release; then
        reason="this is not Debian 12"
      elif [[ -n $(missing_debian_packages) ]] && ! can_install; then
        reason="Debian's packages need sudo"
      else
        toolchain=debian
      fi
      ;;
    *) echo "dev: DEV_TOOLCHAIN is debian or conda, and not $DEV_TOOLCHAIN" >&2; exit 2 ;;
  esac
}

install_debian_packages() {
  local missing sudo=()
  mapfile -t missing < <(missing_debian_packages)
  ((${#missing[@]})) || return 0
  echo "dev: installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

conda_program() { type -P micromamba mamba conda | head -1; }
conda_folder() { folder_for "$1" "conda-$1.txt"; }
has_conda_packages() { [[ -e $(conda_folder "$1")/complete ]]; }

install_conda_packages() {
  local folder
  folder=$(conda_folder "$1")
  ! has_conda_packages "$1" || return 0
  echo "dev: installing packaging/conda-$1.txt from conda-forge in $folder"
  rm -rf "$folder"
  # The packages' licences stay where they are unpacked, so `conda clean` must not reach them.
  CONDA_PKGS_DIRS=$cache/conda-packages quietly "$(conda_program)" create --yes --prefix "$folder" --override-channels --channel conda-forge \
    --file "$root/packaging/conda-$1.txt"
  touch "$folder/complete"
}

# Before anything is downloaded.
announce_conda() {
  ! has_conda_packages build || return 0
  local free
  free=$(df --output=avail --block-size=1G "$cache" | tail -1)
  echo "dev: $reason, so the toolchain comes from conda-forge, into $cache"
  local -A disk=([demo]=12 [product]=8 [all]=20) minutes=([demo]=7 [product]=12 [all]=15)
  echo "dev: this needs ${disk[$scope]} GB of disk, of which ${free// /} GB are free, and about ${minutes[$scope]} minutes on two cores"
  if [[ $(uname -m) != x86_64 ]]; then
    echo "dev: packaging/conda-build.txt is for x86-64; on this machine, use Debian 12 and sudo"
    exit 1
  elif [[ -z $(conda_program) ]]; then
    echo "dev: put micromamba, mamba or conda on the PATH first. None needs root: https://conda-forge.org/download/"
    exit 1
  fi
}

# Unpacks the Debian packages that a list names, on any system and without root.
install_headers() {
  local folder mirror
  folder=$(folder_for headers "headers-$1.txt")
  [[ ! -e $folder/complete ]] || return 0
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | grep -m1 ^http) || true
  quietly cmake -DMIRROR="${mirror:-https://deb.debian.org/debian/}" -DLIST="$root/packaging/headers-$1.txt" \
    -DFOLDER="$folder" -P "$root/cmake/FetchHeaders.cmake"
  touch "$folder/complete"
}

# usage: make_environment FOLDER PYTHON
make_environment() {
  "$2" -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check uv
}

# usage: add_python_packages FOLDER UV-ARGUMENT...
add_python_packages() {
  # uv is much faster than pip, but reads none of its settings.
  local index=${PIP_INDEX_URL:-$("$1/bin/pip" config get global.index-url 2>/dev/null || true)}
  UV_NATIVE_TLS=1 UV_HTTP_TIMEOUT=600 "$1/bin/uv" pip install --quiet --python "$1/bin/python" \
    ${index:+--default-index "$index"} "${@:2}"
}

has_python_packages() { [[ -e $1/complete && -x $1/bin/python ]]; }

# usage: install_python_packages FOLDER LIST PYTHON [SED-SCRIPT]
install_python_packages() {
  ! has_python_packages "$1" || return 0
  echo "dev: installing packaging/$2 in $1"
  make_environment "$1" "$3"
  sed "${4:-}" "$root/packaging/$2" >"$1/requirements.txt"
  add_python_packages "$1" --compile-bytecode --requirement "$1/requirements.txt"
  touch "$1/complete"
}

# Sets the environment, $cmake_options, and $flavour, which tells the toolchains' folders apart.
enter_toolchain() {
  local prefix headers cross
  headers=$(folder_for headers headers-all.txt)/usr/include
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
  # The wheel gets the compiler and the flags of the dev build, whose objects the compiler cache then has.
  flavour="" cmake_options=("-DCMAKE_INCLUDE_PATH=$headers" -DSOL_WERROR=ON)
  [[ $toolchain == conda ]] || return 0
  prefix=$(conda_folder build)
  headers+=";$(folder_for headers headers-conda.txt)/usr/include"
  # The cross compiler's folder has a newer compiler for this machine too, so it comes last.
  export PATH=$prefix/bin:$PATH:$(conda_folder arm)/bin:$(conda_folder tools)/bin
  export PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig:$prefix/share/pkgconfig
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  flavour=$prefix cross=$(conda_folder arm)/bin/aarch64-conda-linux-gnu
  cmake_options=("-DCMAKE_INCLUDE_PATH=$headers" "-DCMAKE_PREFIX_PATH=$prefix" "-DSOL_LLVM_ROOT=$prefix"
    "-DCMAKE_IGNORE_PREFIX_PATH=/usr;/usr/local;/" -DSOL_WERROR=OFF)
  [[ $scope == demo ]] || cmake_options+=("-DSOL_AARCH64_C=$cross-gcc" "-DSOL_AARCH64_CXX=$cross-g++")
}

install_toolchain() {
  if [[ $toolchain == debian ]]; then
    install_debian_packages
  else
    announce_conda
    install_conda_packages build
    install_headers conda
  fi
  [[ $scope != demo ]] || return 0
  install_headers all
  [[ $toolchain == conda ]] || return 0
  install_conda_packages arm
  ln -sf qemu-execve-aarch64 "$(conda_folder arm)/bin/qemu-aarch64"
  [[ $scope != all ]] || install_conda_packages tools
}

# Debian 12's software Vulkan device has no cooperative matrices, and its PoCL reads no SPIR-V. The newer ones need
# different releases of their libraries, so each has a folder.
install_recent_drivers() {
  [[ $(uname -m) == x86_64 && -n $(conda_program) ]] || return 0
  install_conda_packages vulkan
  install_conda_packages pocl
}
