#!/usr/bin/env bash
# usage: build.sh BUILD FOLDER [REVISION]
# Packs a finished build into FOLDER, and prints the package's path.
set -euo pipefail
umask 022
packaging=$(dirname "$(dirname "$(readlink -f "$0")")")
build=$(realpath "$1") revision=${3:-1}
mkdir -p "$2"
folder=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Without the Python package, which belongs beside each user's own PyTorch.
cmake --install "$build" --prefix all --strip >/dev/null
mkdir -p root/usr/{bin,lib/sol} root/DEBIAN
mv all/sol/{bin,include,lib,share} root/usr/lib/sol
mkdir root/usr/lib/{cmake,pkgconfig}
ln -s ../sol/lib/cmake/sol root/usr/lib/cmake
for name in sol sol-sdk; do
  sed 's|^prefix=.*|prefix=/usr/lib/sol|' "root/usr/lib/sol/lib/pkgconfig/$name.pc" >"root/usr/lib/pkgconfig/$name.pc"
done
ln -s ../lib/sol/bin/{sold,solctl} root/usr/bin

place() { install -D -m 0644 "$packaging/$1" "root/$2"; }
place deb/sold.toml etc/sol/sold.toml
place completion/solctl.bash usr/share/bash-completion/completions/solctl
ln -s solctl root/usr/share/bash-completion/completions/sold
place completion/solctl.zsh usr/share/zsh/vendor-completions/_solctl
place completion/solctl.fish usr/share/fish/vendor_completions.d/solctl.fish
for unit in sold.service sold.socket sold-admin.socket; do place "systemd/$unit" "lib/systemd/system/$unit"; done
for page in solctl.1 sold.toml.5 sold.8; do place "man/$page" "usr/share/man/man${page##*.}/$page"; done
for page in administration.md cluster.md security.md; do place "../docs/$page" "usr/share/doc/sol-compiler/$page"; done
python3 "$packaging/notices.py" root/usr/share/doc/sol-compiler/THIRD_PARTY_NOTICES.txt --build "$build" --without-python
gzip -9n root/usr/share/man/*/*
install -m 0755 "$packaging"/deb/{postinst,prerm,postrm} root/DEBIAN
echo /etc/sol/sold.toml >root/DEBIAN/conffiles

mkdir debian
touch debian/control
# The plugin's run path leads to a link in the development package, which does not say whose library it is.
echo "libLLVM 22.1 libllvm22" >debian/shlibs.local
libraries=$(dpkg-shlibdeps -O --warnings=0 root/usr/lib/sol/{bin/*,lib/*.so,lib/plugins/*.so} \
  2> >(grep -v "from library name 'libsol.so'" >&2))
sed -e "s/@VERSION@/$(root/usr/bin/sold --version)-$revision/" -e "s/@ARCHITECTURE@/$(dpkg --print-architecture)/" \
  -e "s/@SIZE@/$(du -sk root | cut -f1)/" -e "s/@LIBRARIES@/${libraries#*=}/" "$packaging/deb/control" >root/DEBIAN/control
mkdir out
dpkg-deb --root-owner-group -Zzstd --build root out >/dev/null
package=$(basename out/*.deb)
mv "out/$package" "$folder"
echo "$folder/$package"
