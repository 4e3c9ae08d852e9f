"""Clients that find the system daemon by themselves. Each test has a /run of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import sol
from harness import BARE_CLIENT, LONG, ROOT, finish, wait_for
from protocol import HELLO, Peer, framed
from software_gpus import DEBIAN_LAVAPIPE
from workstation import ANN, BEN, needs_root

pytestmark = [needs_root, pytest.mark.slow, pytest.mark.daemon]


@pytest.fixture
def machine(station):
    (run := station.folder / "run").mkdir()
    script = 'mount --bind "$0" /run && echo ready && read -r _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, run], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        station.root.prefix = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"]
        station.socket, station.flags = run / "sol/sold.sock", []
        del station.root.env["SOL_SOCKET"], station.root.env["SOL_CWD"]
        (home := station.folder / "home").mkdir()
        os.chown(home, ANN, ANN)
        station.root.env["XDG_CACHE_HOME"] = str(home)
        yield station
        station.kill()
        for socket_file in run.glob("sol/*.sock"):
            socket_file.unlink()
        station.user(ANN).solctl("stop")
        shutil.rmtree(f"/tmp/sol-{ANN}", ignore_errors=True)


def private_stores(machine):
    return list(machine.folder.glob("home/sol/*"))


def conversation(site):
    """One process, with a function that has it make a request."""
    client = site.python(BARE_CLIENT)

    def ask(wait=True, **request):
        print(json.dumps(request), file=client.stdin, flush=True)
        return answer() if wait else answer

    def answer():
        return json.loads(next(line for line in client.stdout if line != "compiling\n"))

    return ask


def test_clients_find_it_unless_they_are_told_otherwise(machine):
    machine.start()
    ann = machine.user(ANN)
    assert ann.ask()["notices"] == []
    assert machine.user(BEN).ask()["hit"]
    assert ann.report("status")["socket"] == "/run/sol/sold.sock"
    assert private_stores(machine) == []

    ann.env["SOL_CWD"] = str(machine.folder / "home/elsewhere")
    answer = ann.ask()
    assert (answer["hit"], "passed over" in answer["notices"][0]) == (False, True)
    assert ann.solctl("stop").stdout == "stopped\n"
    assert machine.daemon.poll() is None


def test_a_gpu_that_it_cannot_reach_is_left_to_a_private_daemon(machine):
    machine.start(env=machine.root.env | {"VK_ICD_FILENAMES": "/absent.json"})
    script = """if True:
        import json, torch, sol
        sol.config["strict"], sol.config["autotuning"] = True, False
        sol.device.set("vulkan")
        (fast := sol.optimize(torch.neg))(torch.ones(3))
        print(json.dumps({"source": sol.explain(fast).source()}))
    """
    seen = finish(machine.user(ANN).python("-c", script, VK_ICD_FILENAMES=str(DEBIAN_LAVAPIPE)))
    assert "the system daemon cannot reach the device vulkan:llvmpipe" in seen["log"]
    assert "#version 460" in seen["source"]


def test_in_the_background_it_reports_its_start_and_leaves_nothing_behind(machine):
    def start():
        return subprocess.run([*machine.command(), "--background"], capture_output=True, text=True, check=False)

    assert start().returncode == 0
    try:
        os.kill(machine.status("pid"), signal.SIGHUP)
        second = start()
        assert (second.returncode, second.stderr) == (1, "sold: another daemon listens on /run/sol/sold.sock\n")
    finally:
        assert machine.root.solctl("stop").stdout == "stopped\n"
    assert machine.user(ANN).ask()["notices"] == []


def test_root_at_the_users_socket_cannot_lock_out_the_administrator(machine):
    machine.start("limits.connections_per_user = 1")
    with Peer(machine.socket):
        assert "limit of 1 connections" in machine.root.solctl("status").stderr
        assert machine.root.solctl("stop").stdout == "stopped\n"


def test_systemds_sockets_outlast_the_daemon(machine):
    """The first client starts it, and one that comes between two daemons waits."""
    admin = machine.folder / "admin.sock"
    machine.socket.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
        for listener, path, mode in ((first, admin, 0o600), (second, machine.socket, 0o666)):
            listener.bind(str(path)), path.chmod(mode), listener.listen()
        script = 'exec 3<&0 4<&1; LISTEN_PID=$$ LISTEN_FDS=2 LISTEN_FDNAMES=admin:clients exec "$@"'
        for hit in (False, True):
            client = machine.user(ANN).start()
            with subprocess.Popen(["sh", "-c", script, "sh", *machine.command()], stdin=first, stdout=second) as daemon:
                assert finish(client)["hit"] == hit
                assert machine.root.solctl("stop").stdout == "stopped\n"
                assert daemon.wait(60) == 0
    assert private_stores(machine) == []


def test_a_restart_drains_and_clients_reconnect(machine):
    machine.start()
    ask = conversation(machine.user(ANN))
    answer = ask(wait=False, widths=LONG)
    wait_for(lambda: machine.status("jobs") == 1)
    machine.daemon.terminate()
    assert answer()["kernels_compiled"] == len(LONG) - 1
    assert machine.daemon.wait(60) == 0
    answer = ask(wait=False, widths=LONG)
    machine.start()
    assert answer()["hit"]
    assert private_stores(machine) == []


def pretend(machine, *replies, uid=0):
    """Another release's daemon, which answers each connection's messages with these."""
    machine.socket.parent.mkdir()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(machine.socket)), machine.socket.chmod(0o666)
    os.seteuid(uid), listener.listen(), os.seteuid(0)

    def serve():
        while True:
            with listener.accept()[0] as peer:
                for reply in replies:
                    if peer.recv(1 << 20):
                        peer.sendall(reply)

    threading.Thread(target=serve, daemon=True).start()


def greeting(**changes):
    fields = {"version": "7.0", "build": "another", "revision": 99, "frameworks": ["pytorch"], "devices": ["cpu"]}
    return framed({"hello": 1, "greeting": fields | changes}, "DaemonMessage")


def refusal(status, message):
    return framed({"failure": {"status": status, "message": message}}, "DaemonMessage")


@pytest.mark.parametrize(
    ("replies", "why"),
    [
        (lambda: [HELLO], "is too old for this client"),
        (lambda: [greeting(oldestClient=99)], "is SOL 7.0, which is too new"),
        (lambda: [refusal(3, "the client speaks protocol 1, and the daemon 2")], "is of another release"),
        (lambda: [greeting(devices=["vulkan"])], "has no device cpu"),
        (lambda: [greeting(frameworks=[])], "has no plugin for pytorch"),
        (lambda: [greeting(), refusal(2, "SOL lacks the operator")], "is too old for a network"),
        (lambda: [], "keeps hanging up"),
    ],
)
def test_a_client_that_it_cannot_serve_uses_its_own_daemon_and_says_so(machine, replies, why):
    pretend(machine, *replies())
    answer = machine.user(ANN).ask()
    assert "error" not in answer
    assert f"the system daemon {why}" in answer["notices"][0]
    assert len(private_stores(machine)) == 1


def test_a_daemon_of_some_other_user_is_not_believed(machine):
    pretend(machine, uid=BEN)
    script = "import torch, sol\nfor n in (2, 3): sol.optimize(torch.neg)(torch.ones([2] * n))\nprint('{}')"
    assert (
        finish(machine.user(ANN).python("-c", script))["log"].count(f"belongs to user {BEN}, who is not trusted") == 1
    )


def test_a_container_with_another_uid_and_no_home_works_across_a_restart(machine):
    machine.start()
    machine.user(ANN).ask()
    # Root in there is Ben out here, the daemon's uid is unknown, and only the socket's folder is mounted.
    (inner := machine.folder / "container/sol").mkdir(parents=True)
    setup = 'mount --bind /run/sol "$0" && mount --rbind "$0/.." /run'
    setup += ' && mount -t tmpfs -o ro tmpfs "$XDG_CACHE_HOME" && exec "$@"'
    enter = f"""import ctypes, os, runpy, sys
sys.argv = [{str(BARE_CLIENT)!r}]
client = runpy.run_path(sys.argv[0])
libc = ctypes.CDLL(None)
os.setgid({BEN}), os.setuid({BEN}), libc.prctl(4, 1)
assert libc.unshare(0x10000000) == 0
open("/proc/self/uid_map", "w").write("0 {BEN} 1")
seen = os.getuid(), os.stat("/run/sol").st_uid, os.path.exists("/run/sol-admin")
assert seen == (0, 65534, False), seen
for line in sys.stdin:
    print(client["json"].dumps(client["ask"]()), flush=True)
"""
    site = machine.root
    env = site.env | {"PYTHONPATH": str(readable_package(machine.folder))}
    command = [
        *site.prefix,
        "unshare",
        "--mount",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        setup,
        inner,
        sys.executable,
        "-c",
        enter,
    ]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as container:
        print(file=container.stdin, flush=True)
        assert json.loads(container.stdout.readline())["hit"]
        machine.kill()
        print(file=container.stdin, flush=True)
        machine.start()
        answer = json.loads(container.stdout.readline())
    assert (answer["hit"], answer["notices"]) == (True, [])
    assert len(machine.user(BEN).report("cache", "list")) == 1


def readable_package(folder):
    shutil.copytree(Path(sol.__file__).parent, folder / "packages/sol")
    subprocess.run(["chmod", "-R", "a+rX", folder / "packages"], check=True)
    return folder / "packages"


@pytest.mark.parametrize("system", [False, True])
def test_two_releases_in_turn_restart_and_recompile_nothing(machine, system):
    machine.start()
    build = json.loads(
        subprocess.check_output(["sed", "-nE", r's/.*buildId.*(".*").*/\1/p', ROOT / "build/dev/support/build_id.cpp"])
    )
    other = readable_package(machine.folder)
    for file in [*other.glob("sol/bin/*"), *other.glob("sol/*.so"), other / "sol/lib/libsol.so"]:
        file.write_bytes(file.read_bytes().replace(build.encode(), build[::-1].encode()))
    if not system:
        machine.root.solctl("stop")
    releases = [machine.user(ANN), machine.user(ANN)]
    releases[1].env |= {"PYTHONPATH": str(other), "PATH": f"{other}/sol/bin:{os.environ['PATH']}"}
    try:
        seen = [(release.ask()["hit"], release.report("status")["pid"]) for release in releases * 3]
    finally:
        releases[1].solctl("stop")
    assert [hit for hit, _ in seen] == [False, system, True, True, True, True]
    assert len({pid for _, pid in seen}) == (1 if system else 2)
