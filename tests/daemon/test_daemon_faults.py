"""Real processes, really killed, and stores on disks that misbehave. Every plan that comes back is run."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sol
from bare_client import Listener, request_for, trace
from harness import assert_matches, children_of, wait_for
from sol import _native
from sol.pytorch.base.tensors import allocate
from workstation import needs_root

pytestmark = [pytest.mark.slow, pytest.mark.daemon]


@pytest.fixture
def own(site, monkeypatch):
    """This process uses the site's daemon."""
    for name in ("SOL_CWD", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, site.env[name])
    return site


def run(widths, compile=True, autotuning=False):
    """Whether it was a hit."""
    request = request_for(trace(widths, 5), threads=1, autotuning=autotuning, compile=compile, budget=0.05)
    answer = _native.request_plan(request, Listener())
    tensors = [torch.randn(5, widths[0]), *map(torch.randn, widths[1:], widths[:-1])]
    expected = torch.linalg.multi_dot([tensors[0], *(weight.T for weight in tensors[1:])])
    assert_matches(_native.load_plan(request, answer).run(tensors, allocate), [expected])
    return answer.hit


def daemon_of(site):
    """Also one that is still starting."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes()
            if b"sold\0--background\0" in words and os.fsencode(site.folder) in words:
                return int(process.name)
    return None


@pytest.mark.parametrize("kills", [30, pytest.param(200, marks=pytest.mark.full)])
def test_kills_at_random_moments_lose_nothing_that_was_answered(own, kills):
    answered, over = [], threading.Event()

    def client(seed):
        draw = random.Random(seed)
        while not over.is_set():
            asked = {"widths": [draw.randrange(2, 9) for _ in range(3)], "autotuning": draw.random() < 0.1}
            known = asked in answered
            try:
                assert run(**asked) or not known
                answered.append(asked)
            except sol.Error as error:
                assert error.transient, error  # It was killed several times in a row.

    draw, done = random.Random(kills), 0
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, seed) for seed in (1, 2, 3)]
        try:
            while done < kills and not any(each.done() for each in clients):
                time.sleep(draw.expovariate(5))
                with contextlib.suppress(OSError, IndexError):
                    daemon = wait_for(lambda: daemon_of(own))
                    os.kill(daemon if draw.random() < 0.5 else draw.choice(children_of(daemon)), signal.SIGKILL)
                    done += 1
        finally:
            over.set()
        for each in clients:
            each.result(timeout=120)
    assert len(answered) > kills / 10
    assert all(run(**asked, compile=False) for asked in answered)
    assert own.report("cache", "verify")["damaged"] == 0


def test_a_killed_worker_costs_no_request(own):
    own.report("plugins")
    daemon, killed = daemon_of(own), []
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(run, list(range(2, 22)))
        wait_for(lambda: any(job["stage"] == "compiling" for job in own.report("top")["jobs"]) or request.done())
        for worker in children_of(daemon):
            os.kill(worker, signal.SIGKILL)
            killed.append(worker)
        assert not request.result()
    assert killed


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(s, marks=pytest.mark.full) for s in range(4, 40))])
def test_flipped_bytes_cost_only_compiles(own, seed):
    networks = [[width, 3] for width in range(2, 10)]
    for number, widths in enumerate(networks):
        run(widths)
        if number % 3 == 2:  # The next start moves RocksDB's log into a table.
            own.solctl("stop")
    own.solctl("stop")
    draw = random.Random(seed)
    files = sorted(file for file in own.folder.glob("*/db-*/*") if file.stat().st_size)
    for file in [*draw.sample(files, 1 + seed % 4), max(files, key=lambda file: file.stat().st_size)]:
        content = bytearray(file.read_bytes())
        content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        file.write_bytes(content)

    assert sum(map(run, networks)) > 0
    assert own.solctl("cache", "verify").stdout.startswith("whole")
    for widths in networks:
        run(widths)
    own.solctl("stop")
    assert all(map(run, networks))
    assert own.report("cache", "verify")["damaged"] == 0


@pytest.fixture
def small_disk(own):
    """Returns a function that fills it."""
    own.folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80M", "tmpfs", own.folder], check=True)

    def fill():
        subprocess.run(["dd", "if=/dev/zero", f"of={own.folder}/filler", "bs=4k"], capture_output=True, check=False)
        assert shutil.disk_usage(own.folder).free == 0

    yield fill
    own.solctl("stop")
    subprocess.run(["umount", "--lazy", own.folder], check=True)


@needs_root
@pytest.mark.parametrize("moment", ["before there is a store", "while it runs", "between two daemons"])
def test_a_full_disk_still_compiles_and_serves(own, small_disk, moment):
    stored = moment != "before there is a store"
    if stored:
        run([3, 4])
    if moment == "between two daemons":
        own.solctl("stop")
    small_disk()
    assert run([3, 4]) == stored
    assert [run([5, 6]), run([5, 6])] == [False, True]
    assert "disk is full" in own.solctl("doctor").stdout

    (own.folder / "filler").unlink()
    wait_for(lambda: own.report("status")["store_on_disk"])
    os.kill(own.report("status")["pid"], signal.SIGKILL)
    assert run([3, 4])
    assert run([5, 6])


@needs_root
def test_damage_on_a_disk_without_room_for_a_copy_costs_no_more_than_elsewhere(own, small_disk):
    networks = [[width, 3] for width in range(2, 8)]
    assert not any(map(run, networks))
    for _ in range(2):
        own.report("plugins"), own.solctl("stop")
    with next(own.folder.glob("*/db-*/*.sst")).open("r+b") as table:
        table.seek(5000), table.write(b"damage")
    own.report("plugins")
    (own.folder / "filler").write_bytes(bytes(shutil.disk_usage(own.folder).free - (64 << 20) - 50_000))
    assert own.solctl("cache", "verify").returncode == 1
    time.sleep(2.5)  # For the daemon's upkeep.
    assert "its repair needs" in own.solctl("doctor").stdout
    (own.folder / "filler").unlink()
    wait_for(lambda: own.solctl("doctor").returncode == 0)
    assert sum(map(run, networks)) >= len(networks) - 1


def test_a_store_from_a_newer_release_is_left_untouched(site):
    site.ask()
    store = Path(site.report("status")["store"])
    site.solctl("stop")
    (database,) = store.glob("db-*")
    database.rename(store / "db-v99-0123")

    def contents():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in store.rglob("*")}

    before = contents()
    assert "has format 99, and this release reads 2: upgrade SOL" in site.ask()["error"]
    assert contents() == before
