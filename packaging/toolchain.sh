# shellcheck shell=bash
# Sourced by ./dev, which sets $root: chooses a toolchain, installs what is missing of it, and sets the environment.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sol-dev

# Prints a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { echo "$output"; return 1; }
}

# The folder that holds what a list in packaging/ names. A changed list gets a new one.
folder_for() { echo "$cache/$1-$({ cat "$root/packaging/$2"; printf %s "${3:-}"; } | sha256sum | cut -c1-8)"; }

missing_debian_packages() {
  local package
  cat "$root"/packaging/debian-{build,dev}.txt | while read -r package; do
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
  quietly "$(conda_program)" create --yes --prefix "$folder" --override-channels --channel conda-forge \
    --file "$root/packaging/conda-$1.txt"
  touch "$folder/complete"
}

# Before anything is downloaded.
announce_conda() {
  ! has_conda_packages build || return 0
  local free
  free=$(df --output=avail --block-size=1G "$cache" | tail -1)
  echo "dev: $reason, so the toolchain comes from conda-forge, into $cache"
  echo "dev: with PyTorch and the other peers, that downloads 5 GB and needs 20 GB of disk, of which ${free// /} GB are free"
  echo "dev: the first build takes about 20 minutes on two cores; ./dev wheel needs no peers, and 8 GB"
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

# usage: install_python_packages FOLDER LIST PYTHON
install_python_packages() {
  [[ ! -e $1/complete || ! -x $1/bin/python ]] || return 0
  echo "dev: installing packaging/$2 in $1"
  "$3" -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check uv
  # uv is much faster than pip, but reads none of its settings.
  local index=${PIP_INDEX_URL:-$("$1/bin/pip" config get global.index-url 2>/dev/null || true)}
  UV_NATIVE_TLS=1 UV_HTTP_TIMEOUT=600 "$1/bin/uv" pip install --quiet --compile-bytecode --python "$1/bin/python" \
    ${index:+--default-index "$index"} --requirement "$root/packaging/$2"
  touch "$1/complete"
}

# Sets the environment, $cmake_options, and $flavour, which tells the toolchains' folders apart.
enter_toolchain() {
  local prefix headers
  headers=$(folder_for headers headers-all.txt)/usr/include
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
  # The wheel gets the compiler and the flags of the dev build, whose objects the compiler cache then has.
  flavour="" cmake_options=("-DCMAKE_INCLUDE_PATH=$headers" -DSOL_WERROR=ON)
  [[ $toolchain == conda ]] || return 0
  prefix=$(conda_folder build)
  headers+=";$(folder_for headers headers-conda.txt)/usr/include"
  # The cross compiler's folder has a newer compiler for this machine too, so it comes last.
  export PATH=$prefix/bin:$PATH:$(conda_folder arm)/bin PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig:$prefix/share/pkgconfig
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  flavour=$prefix
  cmake_options=("-DCMAKE_INCLUDE_PATH=$headers" "-DCMAKE_PREFIX_PATH=$prefix" "-DSOL_LLVM_ROOT=$prefix"
    "-DCMAKE_IGNORE_PREFIX_PATH=/usr;/usr/local;/" -DSOL_WERROR=OFF)
}

install_toolchain() {
  if [[ $toolchain == debian ]]; then
    install_debian_packages
  else
    announce_conda
    install_conda_packages build
    install_conda_packages arm
    ln -sf qemu-execve-aarch64 "$(conda_folder arm)/bin/qemu-aarch64"
    install_headers conda
  fi
  install_headers all
}

# Debian 12's software Vulkan device has no cooperative matrices, and its PoCL reads no SPIR-V. The newer ones need
# different releases of their libraries, so each has a folder.
install_recent_drivers() {
  [[ $(uname -m) == x86_64 && -n $(conda_program) ]] || return 0
  install_conda_packages vulkan
  install_conda_packages pocl
}
