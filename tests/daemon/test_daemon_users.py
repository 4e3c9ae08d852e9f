"""A shared daemon between users who do not trust each other."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bare_client import trace
from fake_gpus import FakeGpus
from harness import LONG, ROOT, children_of, finish, frozen, full, wait_for
from protocol import HELLO, SCHEMA, Peer, compile_request
from software_gpus import DEBIAN_LAVAPIPE
from workstation import ANN, BEN, SERVICE, needs_root

pytestmark = [needs_root, pytest.mark.slow, pytest.mark.daemon]

SCRIPT = """
import json, torch, sol
sol.config["strict"], sol.config["autotuning::budget"] = True, 10
model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()), torch.randn(2, 3, 16, 16)
fast = sol.optimize(model)
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
print(json.dumps(sol.stats() | {"source": sol.explain(fast).source()}))
"""


@pytest.fixture
def users(station):
    station.start()
    return station.user(ANN), station.user(BEN)


@pytest.mark.parametrize("device", ["vulkan", full("opencl")])
def test_confined_workers_tune_for_a_gpu(station, device):
    station.root.env["VK_ICD_FILENAMES"] = str(DEBIAN_LAVAPIPE)
    station.start(env=station.root.env)
    script = f"import sol; sol.device.set({device!r}); sol.config['autotuning::budget'] = 4\n{SCRIPT}"
    first = finish(station.root.python("-c", script))
    assert min(first["tuning_trials"], first["bytes_uploaded"]) > 0, station.errors()
    homes = [Path(f"/proc/{pid}/environ").read_bytes() for pid in children_of(station.daemon.pid)]
    (timer,) = [pid for pid, home in zip(children_of(station.daemon.pid), homes, strict=True) if b"/driver-" in home]
    assert "Seccomp:\t2" in Path(f"/proc/{timer}/status").read_text()


def test_a_confined_worker_starts_cuda_and_cannot_reach_the_daemons_socket(station):
    rack = FakeGpus(station.socket.parents[1], "sm_80")
    rack.library.unlink()
    shutil.copy(ROOT / "build/dev/test-drivers/libtest_cuda.so", rack.library)  # The daemon's account can read a copy.
    rack.set("forbidden", str(station.socket))
    station.start(env=station.root.env | rack.env)
    (card,) = [device for device in station.root.report("devices") if device["name"] == "nvidia"]
    assert card["available"], card
    assert ctypes.CDLL(str(rack.library)).cuInit(0) != 0  # This process can reach it.


def test_the_second_user_compiles_and_tunes_nothing(users):
    first, second = (finish(user.python("-c", SCRIPT)) for user in users)
    assert min(first["networks_compiled"], first["kernels_compiled"], first["tuning_trials"]) > 0
    work = ("networks_compiled", "kernels_compiled", "tuning_trials", "network_hits", "compiled_calls")
    assert [second[name] for name in work] == [0, 0, 0, 1, 1]
    assert second["source"] == first["source"]


def test_users_who_ask_at_once_share_one_compile(users):
    answers = [finish(client) for client in [user.start(widths=LONG) for user in users * 3]]
    assert sum(not answer["hit"] for answer in answers) == 1
    assert all(len(user.report("cache", "list")) == 1 for user in users)


def test_users_see_only_their_own_networks(station, users, tmp_path):
    ann, ben = users
    network = ann.ask(name="Secret")["hash"]
    symbol = ann.report("explain", network)[0]["kernels"][0]["symbol"]
    assert (ben.report("cache", "list"), ben.report("cache", "stats")["bytes"]) == ([], 0)
    for command in (["explain"], ["cache", "show"]):
        assert "no networks" in ben.solctl(*command, network).stderr
    with Peer(station.socket, BEN) as peer:
        assert "failure" in peer.ask({"source": symbol})
        assert peer.ask({"exportAfter": ""})["batch"]["count"] == 0
    assert "no plan of this user's" in ben.ask(widths=[32, 48, 17], name="Secret")["miss"]

    hanging = ann.start(framework="faulty", model="hang", name="Secret")
    (job,) = wait_for(lambda: ben.report("top")["jobs"])
    assert (job["user"], job["name"], job["hash"]) == (str(ANN), "", "")
    assert ann.report("top")["jobs"][0]["name"] == station.root.report("top", "--all")["jobs"][0]["name"] == "Secret"
    hanging.kill()

    ann.ask(widths=[32, 48, 18], name="Secret")  # Its miss names the first.
    assert ben.ask(widths=[32, 48, 18], name="Mine")["miss"] == "another request asked for it first"
    shown = [
        ben.solctl(*c, plan["hash"]).stdout
        for plan in ben.report("cache", "list")
        for c in (["explain"], ["cache", "show"])
    ]
    assert network[:8] not in "".join(shown)
    assert sorted(map(len, (plan["users"] for plan in station.root.report("cache", "list", "--all")))) == [1, 1, 2]
    assert "Secret" not in station.errors()


def test_clear_is_the_callers_own_affair(station, users):
    ann, ben = users
    ann.ask(autotuning=True), ann.ask(widths=[5, 7])
    network = ben.ask(autotuning=True)["hash"]
    before = ben.report("cache", "show", network)["plans"][0]["made"], ben.report("explain", network)
    assert ann.solctl("cache", "clear").returncode == 0
    assert ann.report("cache", "stats")["bytes"] == 0
    assert station.status("store_bytes") == ben.report("cache", "stats")["bytes"] > 0

    station.kill(), station.start()
    afresh = ann.ask(autotuning=True)
    assert (afresh["hit"], afresh["kernel_hits"], afresh["tuning_trials"] > 0) == (False, 0, True)
    assert ann.ask(autotuning=True)["hit"]
    assert ben.ask(autotuning=True)["hit"]
    assert (ben.report("cache", "show", network)["plans"][0]["made"], ben.report("explain", network)) == before


def test_a_user_past_their_share_evicts_only_their_own(station):
    station.start('[store]\nmax_size = "1M"\nuser_share = "20%"')
    ann, ben = station.user(ANN), station.user(BEN)
    ben.ask()
    for width in range(3, 15):
        ann.ask(widths=[width, 70])
    held = ann.report("cache", "stats")
    assert held["kernels"] < 12
    assert 0 < held["bytes"] <= held["limit_bytes"] == 2**20 // 5
    assert ann.ask(widths=[14, 70])["hit"]
    assert ben.ask()["hit"]


def test_the_administrators_requests_are_refused_at_the_users_socket_even_to_root(station, users):
    users[0].ask()
    requests = [{"stop": None}, {"importBatch": [0] * 8}, {"clearCache": "", "all": True}, {"prune": {}, "all": True}]
    requests += [{"report": "cacheList", "all": True}, {"exportAfter": "", "all": True}, {"show": "", "all": True}]
    for uid in (0, SERVICE, BEN):
        with Peer(station.socket, uid) as peer:
            assert all("is for administrators" in peer.ask(request)["failure"]["message"] for request in requests)
    assert users[0].ask()["hit"]


def test_only_administrators_reach_their_socket(station, users):
    ann, ben = users
    ann.ask()
    file = station.folder / "export"
    assert station.root.report("cache", "export", file, "--all")["exported"] == 5
    for words in (["stop"], ["cache", "import", file], ["cache", "clear", "--all"], ["cache", "list", "--all"]):
        done = ben.solctl(*words)
        assert done.returncode == 1
        assert re.search("administrators.*Permission denied", done.stderr)

    assert station.root.solctl("cache", "clear", "--all").returncode == 0
    assert station.status("store_bytes") == 0
    assert station.root.report("cache", "import", file)["added"] == 5
    assert ben.ask()["hit"]
    assert station.root.solctl("stop").returncode == 0
    assert station.daemon.poll() == 0


def test_no_request_has_room_for_code_a_key_a_tuning_result_or_a_path():
    """A new field needs the same thought as these had, and a line in docs/security.md if it is trusted."""
    requests = SCHEMA.read_text().partition("struct NetworkSummary")[0]
    bytes_and_texts = set(re.findall(r"(\w+) @\d+ :(?:List\()?(?:Data|Text)", requests))
    assert bytes_and_texts == {
        "framework",
        "device",
        "model",
        "name",
        "compilerOptions",
        "gpu",
        "clearCache",
        "explain",
        "source",
        "show",
        "exportAfter",
        "importBatch",
        "importTuning",
        "network",
        "dtype",
        "operator",
        "always",
        "follow",
        "reloadPlugins",
        *("extensions", "ticket", "measurement", "failure"),  # Of a remote device, whose records are its user's alone.
    }


def test_names_of_plugins_and_devices_are_not_paths(station, users, installation):
    plugin = str(installation / "test-plugins/sol_framework_faulty.so")
    users[0].env["SOL_PLUGIN_PATH"] = str(installation / "lib")
    assert "no plugin reads" in users[0].ask(framework=plugin, model="pid")["error"]
    assert "no device" in users[0].ask(device="../plugins/sol_device_cpu.so")["error"]
    assert "not a PyTorch trace" in users[0].ask(model=str(station.folder / "sold.toml"))["error"]
    with Peer(station.socket, ANN) as peer:
        assert "failure" in peer.ask(compile_request("\x7fELF" + "\0" * 60, "faulty"))  # The parser passes it on.
        assert "failure" in peer.ask({"source": "../sold.log"})
    assert station.status("store_entries") == 0


def test_the_daemon_gives_up_root_and_keeps_its_store_to_itself(station, users):
    users[0].ask()
    for pid in [station.daemon.pid, *children_of(station.daemon.pid)]:
        status = Path(f"/proc/{pid}/status").read_text()
        assert re.search(rf"Uid:(\s+{SERVICE}){{4}}\n.*CapEff:\s+0+\n", status, re.S)
    assert [path for path in station.store.rglob("*") if path.stat().st_mode & 0o077] == []


def attempts(station):
    return station.user(ANN).ask(framework="faulty", model=f"try {station.store}/sold.log")["error"].split()[1:]


def test_a_worker_can_do_nothing_but_its_task(station):
    station.start()
    assert attempts(station) == []
    assert station.status("confined")


def test_the_store_stays_hidden_inside_a_folder_that_workers_read(station, installation):
    station.installation = Path(shutil.copytree(installation, station.folder / "copy"))
    station.store = Path(shutil.move(station.store, station.installation / "test-plugins"))
    station.start()
    assert attempts(station) == []


def without(*calls):
    """For a process whose kernel lacks these."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
    for call in calls:
        seccomp.seccomp_rule_add(rules, 0x50000 | errno.ENOSYS, seccomp.seccomp_syscall_resolve_name(call.encode()), 0)
    return lambda: seccomp.seccomp_load(rules)


@pytest.mark.parametrize(
    ("calls", "gap", "possible"),
    [
        (["landlock_create_ruleset"], "refuses Landlock", "read"),
        (
            ["landlock_create_ruleset", "seccomp", "prctl"],
            "refuses seccomp",
            "read write create chmod socket signal own limits fork",
        ),
    ],
)
def test_without_confinement_it_starts_only_if_that_is_allowed(station, calls, gap, possible):
    refused = subprocess.run(station.command(), capture_output=True, text=True, preexec_fn=without(*calls), timeout=60)
    assert refused.returncode == 1
    assert gap in refused.stderr and "allow_unconfined_workers = true" in refused.stderr
    station.start("allow_unconfined_workers = true", preexec_fn=without(*calls))
    assert attempts(station) == possible.split()
    assert gap in station.errors()
    assert gap in station.user(ANN).solctl("doctor").stdout
    assert not station.status("confined")
    assert "error" not in station.user(ANN).ask()


def test_no_parser_is_used_twice_and_no_compiler_serves_two_users(station, users):
    ann, ben = users
    assert len({user.ask(framework="faulty", model="pid")["error"] for user in (ann, ann, ben)}) == 3
    ann.ask()
    with frozen(children_of(station.daemon.pid)):
        assert not ben.ask(widths=[3, 4])["hit"]


@pytest.mark.parametrize("fault", ["folder", "file", "parent", "owner", "group", "link"])
def test_a_plugin_that_another_user_could_write_is_not_loaded(station, installation, fault):
    station.installation = Path(shutil.copytree(installation, station.folder / "copy"))
    folder = station.installation / "test-plugins"
    file = folder / "sol_framework_faulty.so"
    if fault in ("parent", "link"):
        (outside := station.folder / "outside").mkdir()
        outside.chmod(0o777)
        moved = folder if fault == "parent" else file
        moved.symlink_to(shutil.move(moved, outside))
    elif fault == "owner":
        os.chown(file, ANN, 0)
    elif fault == "group":
        os.chown(folder, 0, ANN), folder.chmod(0o775)
    else:
        folder.chmod(0o1777) if fault == "folder" else file.chmod(0o666)
    station.start()
    assert "not loaded, because" in station.user(BEN).ask(framework="faulty", model="pid")["error"]
    assert "error" not in station.user(BEN).ask()


def test_a_store_that_others_could_write_is_refused(station):
    station.store.chmod(0o777)
    done = subprocess.run(station.command(), capture_output=True, text=True, check=False)
    assert (done.returncode, f"other users can write to {station.store}" in done.stderr) == (1, True)


def test_a_private_daemon_admits_nobody_else(site):
    site.ask()
    path = Path(site.report("status")["socket"])
    with pytest.raises(PermissionError):
        Peer(path, ANN)


def test_one_users_flood_holds_up_neither_hits_nor_compiles(station):
    """Ann's jobs never end, so whatever waited behind one of them would not either. bench/ has the times."""
    station.start("[limits]\nconnections_per_user = 60\nrequests_per_user = 20")
    ben = station.user(BEN)
    ben.ask()
    hit, hanging = compile_request(trace([32, 48, 16], 64)), compile_request("hang..", "faulty")
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer(station.socket, ANN)) for _ in range(60)]
        for number, peer in enumerate(peers[:20]):
            peer.socket.sendall(hanging.replace(b"hang..", b"hang%02d" % number))
        wait_for(lambda: station.status("jobs") == 20)
        assert "20 requests in hand (limits.requests_per_user)" in peers[20].ask(hanging)["failure"]["message"]
        assert "compiled" in peers[20].ask(hit)
        for peer in peers[20:40]:
            peer.socket.sendall(hit * 50)  # It reads none of the answers.
        for peer in peers[40:]:
            peer.socket.sendall(HELLO[:7])
        assert "60 connections (limits.connections_per_user)" in station.user(ANN).ask()["error"]

        assert ben.ask()["hit"]
        assert not ben.ask(widths=[3, 4])["hit"]
        assert station.status("hits") == 1 + 20 + 1
    wait_for(lambda: (station.status("jobs"), station.status("connections")) == (0, 1))
    assert station.user(ANN).ask()["hit"]
