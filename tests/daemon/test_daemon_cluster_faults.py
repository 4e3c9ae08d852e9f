"""A remote tier that is down, slow, full or not what it should be."""

import contextlib
import re
import select
import socket
import subprocess
import threading
import time

import pytest

from cluster import outcome_of
from harness import LONG, children_of, frozen, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.daemon]

OTHER = [8, 24]


def assert_one_warning(machine, cause, compiles=2):
    """Of a process that asks for two networks, and in the daemon's log."""
    outcome = machine.run(again=OTHER)
    (warning,) = outcome["warnings"]
    assert cause in warning
    assert outcome["networks_compiled"] == compiles
    assert machine.log().count("remote cache") == 1
    assert cause in machine.status()["remote_problem"]


def test_a_server_that_is_down(machines):
    (machine,) = machines(1)
    assert_one_warning(machine, "Connection refused")
    assert machine.status()["remote_errors"] == 1  # It was left alone after that.
    done = machine.solctl("doctor")
    assert (done.returncode, "Connection refused" in done.stdout) == (1, True)


def test_a_server_that_stalls_and_then_comes_back(redis, machines):
    redis.start()
    first, second = machines(2)
    second.join([first], timeout=1, retry_after="1 h")
    first.run(widths=[8, 40])
    with frozen([redis.process.pid]):
        assert_one_warning(second, "did not answer in time")
        assert second.status()["remote_errors"] == 1
    assert second.solctl("doctor").returncode == 0
    assert second.run(widths=[8, 40])["network_hits"] == 1
    assert "remote_problem" not in second.status()


def test_a_server_that_is_restarted_is_used_again(redis, machines):
    redis.start()
    (machine,) = machines(1, retry_after=0)
    machine.run()
    redis.kill()
    redis.start()
    assert machine.run(widths=OTHER)["warnings"] == []
    redis.kill()
    assert len(machine.run(widths=[8, 40])["warnings"]) == 1
    redis.start()
    assert machine.run(widths=[8, 56])["warnings"] == []
    assert len(redis.names("entry:p")) == 1


@pytest.mark.parametrize("stalls", [False, True])
def test_a_server_that_fails_while_one_machine_compiles_and_another_waits(redis, machines, stalls):
    redis.start()
    holder, waiter = cluster = machines(2)
    for machine in cluster:
        machine.join(cluster, timeout=2).report("plugins")
    pid, jobs = holder.status()["pid"], [holder.begin(widths=LONG)]
    wait_for(lambda: redis.names("lease"))
    with contextlib.ExitStack() as stack:
        with frozen([pid]):
            jobs.append(waiter.begin(widths=LONG))
            wait_for(lambda: "waiting" in waiter.solctl("top", "--once").stdout)
            stack.enter_context(frozen([redis.process.pid])) if stalls else redis.kill()
        outcomes = [outcome_of(job) for job in jobs]
    assert [(outcome["networks_compiled"], len(outcome["warnings"])) for outcome in outcomes] == [(1, 1)] * 2


def test_a_short_stall_does_not_cost_the_cluster_a_compile(redis, machines):
    redis.start()
    holder, other = cluster = machines(2)
    holder.join(cluster, timeout=1, lease_time=1, retry_after="1 h").report("plugins")
    pid, job = holder.status()["pid"], holder.begin(widths=LONG)
    wait_for(lambda: redis.names("lease") and children_of(pid))
    with frozen(children_of(pid)), frozen([redis.process.pid]):
        wait_for(lambda: holder.status()["remote_errors"])
    assert outcome_of(job)["networks_compiled"] == 1
    assert (redis.names("lease"), other.run(widths=LONG)["network_hits"]) == ([], 1)


def test_a_full_server_still_gives_what_it_has(redis, machines):
    redis.start()
    first, second = machines(2)
    first.run()
    redis("config", "set", "maxmemory", "1")
    assert_one_warning(second, "it is full", compiles=1)
    assert "it is full" in second.solctl("doctor").stdout


def test_a_server_that_evicts_all_that_it_gets(redis, machines):
    redis.start("--maxmemory-policy", "allkeys-random")
    used = int(redis("info", "memory").partition(b"used_memory:")[2].split()[0])
    redis("config", "set", "maxmemory", str(used + 200_000))
    for outcome in [outcome_of(job) for job in [machine.begin(widths=LONG) for machine in machines(2)]]:
        assert len(outcome["warnings"]) <= 1
    assert b"evicted_keys:0" not in redis("info", "stats")


@contextlib.contextmanager
def too_slow_for_kernels(redis):
    """Yields the URL of a link to the server, on which a connection stands still once a kernel is written."""

    def relay(near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", redis.port)) as far:
            while True:
                source = select.select([near, far], [], [])[0][0]
                data = source.recv(1 << 20)
                if not data or re.search(rb"(?i)set\r\n\$\d+\r\nsol:1:entry:k", data):
                    break
                (far if source is near else near).sendall(data)
            while near.recv(1 << 20):
                pass

    def serve():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}"


def test_a_slow_link_loses_the_kernels_and_not_the_plan(redis, machines):
    redis.start()
    first, second = machines(2)
    with too_slow_for_kernels(redis) as url:
        (warning,) = first.join([second], url=url, timeout=2).run()["warnings"]
    assert "did not answer in time" in warning
    assert (len(redis.names("entry:p")), redis.names("entry:k")) == (1, [])
    assert second.run()["network_hits"] == 1


@contextlib.contextmanager
def impostor(chunks, pause):
    """Yields the URL of a server that says these things, whatever it is asked."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            for chunk in chunks:
                peer.sendall(chunk)
                time.sleep(pause)
            while peer.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("chunks", "pause", "cause"),
    [
        ([b"$100000\r\n"] + [b"x"] * 100000, 0.05, "did not answer in time"),
        ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], 0, "does not answer as Redis does"),
        ([b"*2000000000\r\n"], 0, "does not answer as Redis does"),
        ([b"-MOVED 1 \x1b[2J\r\n" * 100], 0, "Redis Cluster"),
    ],
    ids=["trickle", "web server", "endless list", "cluster"],
)
def test_a_server_that_is_no_use(machines, chunks, pause, cause):
    with impostor(chunks, pause) as url:
        (machine,) = machines(1, url=url, timeout=1)
        assert_one_warning(machine, cause)


def test_a_password_and_a_database_over_a_socket(redis, machines, tmp_path):
    password = "s3cret/@:% word"
    redis.login = ["-a", password, "-n", "3"]
    redis.start("--requirepass", password)
    (file := tmp_path / "password").write_text(f"{password}\r\n")
    file.chmod(0o600)
    first, second, wrong, without = cluster = machines(4)
    first.join(cluster, url=f"redis://:{password.replace('%', '%25')}@localhost:{redis.port}/3").run()
    second.join(cluster, url=f"unix://default@{redis.socket}?db=3", password_file=str(file))
    assert second.run()["network_hits"] == len(redis.names("entry:p")) == 1
    wrong.join(cluster, url=redis.url.replace("//", "//:s3cret@"))
    assert_one_warning(wrong, "refuses the user or the password")
    assert_one_warning(without, "it wants a password")
    for machine in cluster:
        commands = [["status"], ["status", "--prometheus"], ["top", "--json"], ["doctor"], ["keys", "show"]]
        shown = machine.log() + "".join(machine.solctl(*words).stdout for words in commands)
        shown += subprocess.check_output(["sold", "--check-config"], env=machine.env, text=True)
        assert str(redis.port) in shown or str(redis.socket) in shown
        assert "s3cret" not in shown and machine.key.read_text().split(":")[1].strip() not in shown


def test_tls_with_certificates_on_both_sides(redis, machines, tmp_path):
    def certificate(name, *options):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *files, *options]
        subprocess.run(command, check=True, capture_output=True)
        return str(tmp_path / f"{name}.crt"), str(tmp_path / f"{name}.key")

    server, server_key = certificate("server", "-addext", "subjectAltName=DNS:localhost")
    client, client_key = certificate("client")
    files = ["--tls-cert-file", server, "--tls-key-file", server_key, "--tls-ca-cert-file", client]
    redis.start("--port", 0, "--tls-port", redis.port, *files)
    good = {"url": f"rediss://localhost:{redis.port}", "ca_file": server}
    good |= {"certificate": client, "certificate_key": client_key}
    first, second, third = cluster = machines(3, **good)
    first.run(widths=LONG)
    assert second.run(widths=LONG)["network_hits"] == 1
    for change, cause in [
        ({"ca_file": None}, "its certificate is not believed: self-signed"),
        ({"url": f"rediss://127.0.0.1:{redis.port}"}, "its certificate is not believed: IP address mismatch"),
        ({"certificate": None}, "TLS failed"),
        ({"ca_file": "absent"}, "cannot read remote.ca_file: No such file"),
    ]:
        assert cause in third.join(cluster, **good | change).solctl("doctor").stdout
    third.env["SSL_CERT_FILE"] = server
    assert third.join(cluster, **good | {"ca_file": None}).run(widths=LONG)["network_hits"] == 1
