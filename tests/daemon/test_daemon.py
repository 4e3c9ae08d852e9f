import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

import sol
from harness import BARE_CLIENT, LONG, alive, finish, frozen, wait_for
from protocol import HELLO

pytestmark = pytest.mark.daemon


def test_clients_that_start_together_share_one_daemon_and_one_compile(site):
    # Their batch sizes differ, so their requests do too, and meet only at the network.
    answers = [finish(client) for client in [site.start(widths=LONG, batch=1 + i % 3) for i in range(12)]]
    assert sum(not answer["hit"] for answer in answers) == 1
    assert sum(answer["kernels_compiled"] for answer in answers) == len(LONG) - 1
    assert len({answer["hash"] for answer in answers}) == 1
    assert sum(answer["stages"] == ["compiling"] for answer in answers) > 1


def test_networks_in_flight_share_their_kernels(site):
    answers = [finish(client) for client in [site.start(widths=[*LONG, last]) for last in (3, 5)]]
    assert sum(answer["kernels_compiled"] for answer in answers) == site.report("cache", "stats")["kernels"]
    assert sum(answer["kernel_hits"] for answer in answers) == len(LONG) - 2 + 1


def test_a_hit_needs_no_worker_and_does_not_wait_for_one(site):
    site.ask()
    with frozen(site.workers()):
        stalled = site.start(widths=[7, 9])
        assert site.ask()["hit"]
        assert stalled.poll() is None
    assert not finish(stalled)["hit"]


def test_tuning_records_serve_other_networks_and_other_daemons(site):
    first = site.ask(autotuning=True)
    assert first["tuning_trials"] > 0
    assert first["stages"] == ["compiling", "tuning"]
    assert site.report("cache", "stats")["tuning_records"] == 2
    site.solctl("stop")
    part = site.ask(widths=[48, 16], autotuning=True)
    assert (part["hit"], part["tuning_trials"]) == (False, 0)


def test_no_budget_means_no_trials(site):
    assert site.ask(autotuning=True, budget=0)["tuning_trials"] == 0


def test_options_are_part_of_the_key_and_policy_is_not(site):
    site.ask()
    assert site.ask(name="other", budget=1, compile=False)["hit"]
    assert "is not in the cache" in site.ask(threads=3, compile=False)["error"]
    assert not site.ask(threads=3)["hit"]


def test_a_request_outlives_the_death_of_its_daemon(site):
    client = site.start(widths=LONG)
    assert client.stdout.readline() == "compiling\n"
    pid, workers = site.report("status")["pid"], site.workers()
    os.kill(pid, signal.SIGKILL)
    assert "error" not in finish(client)
    assert site.report("status")["pid"] != pid
    assert workers
    wait_for(lambda: not any(map(alive, workers)))


def test_ctrl_c_ends_the_wait_and_the_work(faulty):
    faulty.report("plugins")
    client = faulty.start(framework="faulty", model="hang")
    wait_for(lambda: faulty.report("status")["jobs"] == 1)
    workers = faulty.workers()
    client.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in client.communicate(timeout=30)[1]
    wait_for(lambda: faulty.report("status")["cancelled"] == 1)
    assert faulty.report("status")["jobs"] == 0
    assert not all(map(alive, workers))


def test_a_compile_goes_on_while_anybody_waits_for_it(site):
    site.ask()
    first = site.start(widths=LONG)
    assert first.stdout.readline() == "compiling\n"
    with frozen(site.workers()):
        second = site.start(widths=LONG)
        assert second.stdout.readline() == "compiling\n"
        first.kill()
        first.wait()
    assert "error" not in finish(second)
    assert [site.report("status")[name] for name in ("compiles", "cancelled")] == [2, 1]


def test_compiles_run_at_low_priority_and_trials_do_not(site):
    site.ask(autotuning=True)
    priorities = sorted(os.getpriority(os.PRIO_PROCESS, pid) for pid in site.workers())
    assert priorities[0] == os.nice(0)
    assert priorities[1:] == [max(10, os.nice(0))] * (len(priorities) - 1)


def test_stop_finishes_what_is_in_hand_and_the_rest_goes_to_the_next_daemon(site):
    site.ask()
    pid, running = site.report("status")["pid"], site.start(widths=LONG)
    assert running.stdout.readline() == "compiling\n"
    with frozen(site.workers()):
        stopping = subprocess.Popen(["solctl", "stop"], env=site.env)
        wait_for(lambda: "finishing 1 requests" in next(site.folder.glob("*/sold.log")).read_text())
        late = site.start(widths=[3, 4])
        assert site.ask()["hit"]
    assert finish(running)["kernels_compiled"] == len(LONG) - 1
    assert stopping.wait(60) == 0
    assert not alive(pid)
    assert not finish(late)["hit"]


def test_a_plugin_that_an_upgrade_replaces_goes_on_as_it_was(site, installation, tmp_path):
    plugin = Path(shutil.copy(installation / "test-plugins/sol_framework_faulty.so", tmp_path))
    site.env["SOL_PLUGIN_PATH"] = str(tmp_path)
    assert "died of signal 6" in site.ask(framework="faulty", model="crash")["error"]
    plugin.unlink()
    plugin.write_text("half written")
    assert site.ask(framework="faulty", model="pid")["error"].isdigit()


def test_the_log_is_rotated_and_users_text_stays_text(site):
    site.configure('[log]\nmax_size = "1K"\nfiles = 3')
    finish(site.python(BARE_CLIENT, *[json.dumps({"framework": "\x1b[2J\n" + "x" * 50})] * 40))
    logs = sorted(site.folder.glob("*/*.log"))
    assert [log.name for log in logs] == ["sold.1.log", "sold.2.log", "sold.log"]
    assert all(log.stat().st_size <= 1024 and r"\x1b[2J\n" in log.read_text() for log in logs)


def test_a_crashing_worker_fails_its_own_request_only(faulty):
    bystander = faulty.start(widths=LONG)
    assert bystander.stdout.readline() == "compiling\n"
    pid = faulty.report("status")["pid"]
    error = faulty.ask(framework="faulty", model="crash")["error"]
    assert "sol_framework_faulty.so died of signal 6" in error
    assert "malformed message" in faulty.ask(framework="faulty", model="no graph")["error"]
    assert "error" not in finish(bystander)
    assert not faulty.ask()["hit"]
    assert faulty.report("status")["pid"] == pid


def test_a_worker_killed_while_idle_costs_nothing(site):
    site.ask()
    for pid in site.workers():
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda pid=pid: not alive(pid))
    assert "error" not in site.ask(widths=[3, 4])


def test_a_plugin_for_another_abi_is_listed_with_the_reason(faulty):
    (plugin,) = [plugin for plugin in faulty.report("plugins") if plugin["name"] == "outdated"]
    assert "ABI version 0" in plugin["error"]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"model": "{"}, "not a PyTorch trace"),
        ({"model": '{"version": 99}'}, "version 99"),
        ({"model": "[" * 1001}, "nested past the limit of 1000"),
        ({"framework": "theano"}, 'framework "theano"; there are: numpy, onnx, pytorch, tensorflow'),
        ({"device": "abacus"}, 'no device "abacus"'),
        ({"threads": 0}, "from 1 to 4096 threads"),
        ({"widths": [2, 2**31]}, "past the limit"),
    ],
)
def test_a_bad_request_gets_its_cause(site, asked, cause):
    assert cause in site.ask(**asked)["error"]


def test_a_malformed_message_ends_its_own_connection_only(site):
    site.ask()
    status = site.report("status")

    def connect():
        peer = socket.socket(socket.AF_UNIX)
        peer.settimeout(30)
        peer.connect(status["socket"])
        return peer

    draw = random.Random(0)
    messages = [b"\xff\xff\xff\x7f", bytes(4), HELLO + HELLO, HELLO.replace(b"\1\0\0\0\0", b"\7\0\0\0\0")]
    messages += [HELLO * (i % 2) + struct.pack("<I", 40) + draw.randbytes(40) for i in range(40)]
    with connect() as stalled:
        stalled.sendall(HELLO[:9])
        for message in messages:
            with connect() as peer:
                peer.sendall(message)
                reply = b"".join(iter(lambda peer=peer: peer.recv(4096), b""))
                assert any(cause in reply for cause in (b"malformed message", b"past the limit", b"protocol 7"))
        stalled.sendall(HELLO[9:])
        assert sol.__version__.encode() in stalled.recv(4096)
    assert site.ask()["hit"]
    assert site.report("status")["pid"] == status["pid"]


def test_the_daemon_leaves_when_its_folder_is_deleted(site):
    site.ask()
    pid = site.report("status")["pid"]
    shutil.rmtree(site.folder)
    wait_for(lambda: not alive(pid))
    assert not site.ask()["hit"]


def test_the_daemon_inherits_little(site):
    site.env["SECRET"] = "password"
    site.ask()
    process = Path(f"/proc/{site.report('status')['pid']}")
    assert b"SECRET" not in (process / "environ").read_bytes()
    assert (process / "cwd").readlink() == Path("/")
    assert [str((process / "fd" / fd).readlink()) for fd in "01"] == ["/dev/null"] * 2


def test_a_store_that_cannot_be_made_is_named(site):
    site.folder.write_text("a file")
    assert "cannot make the store's folder" in site.ask()["error"]


def test_a_daemon_in_the_foreground(site, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    site.env["SOL_SOCKET"] = str(path)
    assert f"cannot reach the daemon at {path}" in site.ask()["error"]
    with subprocess.Popen(
        ["sold", "--socket", path, "--store", site.folder], stderr=subprocess.PIPE, text=True
    ) as daemon:
        assert "listens on" in daemon.stderr.readline()
        assert not site.ask()["hit"]
        assert site.report("status")["pid"] == daemon.pid
        daemon.terminate()
        assert daemon.wait(30) == 0
    assert not path.exists()
