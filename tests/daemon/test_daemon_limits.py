import contextlib
import socket
import struct

import pytest

from bare_client import trace
from harness import finish, frozen, wait_for
from protocol import Peer, compile_request, framed

pytestmark = [pytest.mark.slow, pytest.mark.daemon]


@pytest.mark.parametrize(
    ("limit", "asked", "words"),
    [
        ('message_size = "1M"', {"padding": 9_000_000}, "a message of 8.58 MiB is past the limit of 1 MiB"),
        ('request_memory_per_user = "1M"', {"padding": 9_000_000}, "limit of 1048576 bytes in requests"),
        ("nodes = 20", {"widths": [4] * 20}, "nodes is past the limit of 20"),
        ("task_time = 1", {"framework": "faulty", "model": "hang"}, "faulty.so has taken more than the limit of 1 s"),
        ("compile_time = 2", {"framework": "faulty", "model": "hang"}, "request has taken more than the limit of 2 s"),
        ('worker_memory = "256M"', {"framework": "faulty", "model": "hoard"}, "out of memory; its limit is 256 MiB"),
    ],
)
def test_past_a_limit_comes_a_refusal_that_names_it(faulty, limit, asked, words):
    faulty.configure(f"[limits]\n{limit}")
    pid = faulty.report("top")["status"]["pid"]
    error = faulty.ask(**asked)["error"]
    assert words in error
    assert error.endswith(f"(limits.{limit.split()[0]})")
    assert "error" not in faulty.ask(widths=[3, 4])
    assert faulty.report("status")["pid"] == pid


def test_a_plan_that_the_store_cannot_keep_is_served_with_a_warning(site):
    site.configure('store.max_size = "16K"')
    assert "past store.user_share or store.max_size" in site.ask(widths=[32, 48, 16, 24, 40])["notices"][0]


def test_a_compiler_that_hangs_is_ended(site):
    site.configure("workers = 1\n[limits]\ntask_time = 2")
    site.ask()
    with frozen(site.workers()):
        errors = [site.ask(widths=[3, 4]).get("error") for _ in range(4)]  # The parser, the checker, the compiler.
    assert "sol_device_cpu.so has taken more than" in errors[2]
    assert errors[3] is None


def test_a_client_that_waits_gets_heartbeats_and_then_its_answer(site):
    site.ask()
    heartbeat = framed({"alive": None}, "DaemonMessage")
    with Peer(site.report("status")["socket"]) as peer:
        with frozen(site.workers()):
            peer.socket.sendall(compile_request(trace([3, 4], 1)))
            assert peer.socket.recv(len(heartbeat), socket.MSG_PEEK) == heartbeat
        assert "compiled" in peer.receive()


def test_a_client_that_stalls_or_never_reads_is_dropped(site):
    site.configure("[limits]\nstall_time = 1")
    path = site.report("top")["status"]["socket"]
    with Peer(path) as stalled, Peer(path) as deaf, Peer(path) as idle:
        stalled.socket.sendall(struct.pack("<I", 1000) + b"half")
        deaf.socket.setblocking(False)
        deaf.socket.send(framed({"report": "status"}) * 3000)
        assert stalled.read() is None
        wait_for(lambda: site.report("status")["connections"] == 2)
        assert "report" in idle.ask({"report": "status"})


def test_an_unread_plan_goes_on_counting_against_its_user(site):
    site.ask()
    path, hit = site.report("status")["socket"], compile_request(trace([32, 48, 16], 64))
    with Peer(path) as peer:
        peer.socket.sendall(hit * 2)
        wait_for(lambda: site.report("status")["hits"] == 1)
        peer.socket.shutdown(socket.SHUT_RDWR)
        assert finish(site.start(widths=[3, 4]))
        assert [site.report("status")[name] for name in ("hits", "connections")] == [1, 2]
    wait_for(lambda: site.report("status")["connections"] == 1)


def test_a_first_release_client_that_shuts_its_side_gets_its_answers(site):
    request = compile_request(trace([3, 4], 1))
    with Peer(site.report("top")["status"]["socket"]) as peer:
        peer.socket.sendall(request * 2)
        peer.socket.shutdown(socket.SHUT_WR)
        assert [peer.receive()["compiled"]["hit"] for _ in range(2)] == [False, True]
        with contextlib.suppress(ConnectionResetError):
            assert peer.read() is None
