#!/bin/sh
# Run by test_deb.py, as root on a machine of its own, in a folder with two revisions of the package and a client.
set -eux
export PATH=/usr/sbin:/usr/bin PYTHONPATH="$PWD"
ask() { setpriv --reuid="$1" --regid="$1" --clear-groups python3 bare_client.py "$2" | tail -1; }
as() { uid=$1 && shift && setpriv --reuid="$uid" --regid="$uid" --clear-groups "$@"; }
daemon() { solctl status | awk '$1 == "pid" { print $2 }'; }
start() {
  [ -d /run/systemd/system ] && return
  solctl stop
  sold --shared --background
}

dpkg -i sol-compiler_*-1_*.deb
start
ask 61001 '{"autotuning": true, "budget": 0.1}' | grep '"hit": false.*"notices": \[\]'
ask 61002 '{"autotuning": true}' | grep '"hit": true, "kernels_compiled": 0, "kernel_hits": 0, "tuning_trials": 0'
as 61002 solctl doctor
as 61002 solctl cache stats | grep 'tuning_records *1'
as 61002 solctl stop 2>&1 | grep administrators
first=$(daemon)
[ "$(stat -c %U "/proc/$first/task")" = _sol ]
man -w solctl sold sold.toml

echo 'files = 7' >>/etc/sol/sold.toml
dpkg -i sol-compiler_*-2_*.deb
ask 61001 '{"widths": [3, 4]}' | grep '"hit": false.*"notices": \[\]'
start
[ "$(daemon)" != "$first" ]
ask 61002 '{"autotuning": true}' | grep '"hit": true'
sold --shared --check-config | grep 'log.files *7'

if [ -d /run/systemd/system ]; then
  ln -s /usr/bin/redis-check-rdb redis-server && ./redis-server --bind 127.0.0.1 --daemonize yes
  solctl keys generate /etc/sol/key && chown _sol /etc/sol/key
  sed -i 's|^# url = ""|url = "redis://localhost"\nsigning_key = "key"|' /etc/sol/sold.toml
  systemctl restart sold
  solctl doctor | grep '^remote  *no'
  install -D network.conf /etc/systemd/system/sold.service.d/network.conf
  systemctl daemon-reload && systemctl restart sold
  ask 61001 '{"widths": [5, 4]}' | grep '"notices": \[\]'
  solctl status | grep 'remote_published *2'
  rm /etc/sol/key
fi

dpkg --purge sol-compiler
for left in /var/cache/sol /run/sol/sold.sock /etc/sol; do [ ! -e "$left" ]; done
echo "the package works"
