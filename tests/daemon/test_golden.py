"""What each release has written, in tests/golden, is read by this one."""

import json
import platform
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

import sol
from c_programs import build, run
from golden import WEIGHTS, X, network, shape_of
from harness import ROOT, assert_close, finish
from protocol import Peer, as_json, frames_in

pytestmark = pytest.mark.debian

RELEASES = sorted(file.parent for file in ROOT.glob("tests/golden/*/facts.json"))
KINDS = ("requests", "networks", "plans", "kernels", "tuning_records")
RENAMED = {"sizes": "retiredSizes"}  # A field goes by its ordinal, and its name is free to change.
runs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples' code is for x86")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def facts(release):
    return json.loads((release / "facts.json").read_text())


def test_this_release_has_samples():
    assert subprocess.check_output(["solctl", "--version"], text=True).strip() in [folder.name for folder in RELEASES]


def holds(now, then):
    """A later release may have more fields."""
    if isinstance(then, dict):
        return all(holds(now.get(RENAMED.get(key, key)), value) for key, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


def assert_whole(site, release, facts, tmp_path):
    stats, (plan,) = site.report("cache", "stats"), site.report("cache", "list")
    assert [stats[kind] for kind in KINDS] == [1] * 5
    assert site.report("cache", "verify") == {"whole": 5, "damaged": 0}
    assert all(plan[key] == facts["plan"][key] for key in ("hash", "name", "target"))
    assert site.report("cache", "show", plan["hash"])["graph"] == facts["graph"]
    assert "f32x4 = max" in site.solctl("explain", plan["hash"], "--source").stdout
    site.report("tuning", "export", tmp_path / "records")
    now, then = (json.loads(file.read_text())["records"] for file in (tmp_path / "records", release / "tuning.json"))
    assert holds(now, then)


def test_a_store(site, release, facts, tmp_path):
    site.report("plugins")
    store = Path(site.report("status")["store"])
    site.solctl("stop")
    shutil.rmtree(store)
    with tarfile.open(release / "store.tar.xz") as archive:
        archive.extractall(store)
    assert_whole(site, release, facts, tmp_path)


def test_an_export_and_its_signatures(site, release, facts, tmp_path):
    site.configure(f'remote.trusted_keys = ["{facts["public"]}"]')
    assert site.report("cache", "import", release / "export")["added"] == 5
    assert_whole(site, release, facts, tmp_path)


def test_tuning_records(site, release):
    assert site.report("tuning", "import", release / "tuning.json")["added"] == 1


@runs_x86
def test_a_deployed_model(release, tmp_path):
    folder = shutil.copytree(release / "deployed", tmp_path / "deployed")
    assert_close(sol.load(folder)(X[:2]), network(X[:2], WEIGHTS))
    run(build("net_example.c", folder, "-lnet"), "net.safetensors", cwd=folder)
    # Its description lets a later deployment replace its files.
    sol.deploy(lambda x: -x, [X], name="net", path=folder)
    np.testing.assert_array_equal(sol.load(folder)(X), -X)


def test_messages_mean_what_they_did(release, facts):
    assert len(facts["messages"]) == 5
    for name, messages in facts["messages"].items():
        assert holds(as_json(release / "wire" / name), messages), name


def test_the_daemon_answers_a_client_and_tells_it_that_it_needs_its_own(site, release, facts):
    site.report("plugins")
    with Peer(site.report("status")["socket"], greet=False) as peer:
        greeting = peer.ask((release / "wire/hello.request").read_bytes())["greeting"]
        # That makes the client say so, and use a private daemon.
        assert greeting["oldestClient"] > facts["messages"]["hello.request"][0]["revision"]
        refusal = peer.ask((release / "wire/compile.request").read_bytes())["failure"]["message"]
        assert "whose plans this client is too old to run" in refusal
        site.ask()
        _compile, *questions = frames_in((release / "wire/questions.request").read_bytes())
        for question, shape in zip(questions, facts["answers"][1:], strict=True):
            assert set(shape) <= set(shape_of(peer.ask(question)))


def test_the_client_passes_over_a_daemon_and_says_so(site, release, tmp_path):
    script = """
import json, sol
from golden import *
sol.config["strict"], sol.config["verify"] = True, False
print(json.dumps({"result": sol.optimize(network)(X, WEIGHTS).tolist()}))
"""
    env = {"SOL_SOCKET": str(tmp_path / "s"), "PYTHONPATH": f"{ROOT}/tests/support:{site.env['PYTHONPATH']}"}
    with socket.create_server(env["SOL_SOCKET"], family=socket.AF_UNIX) as listener:
        listener.settimeout(60)
        client = site.python("-c", script, **env)
        with listener.accept()[0] as peer:
            peer.recv(int.from_bytes(peer.recv(4), "little"), socket.MSG_WAITALL)
            peer.sendall((release / "wire/hello.answer").read_bytes())
            outcome = finish(client)
    assert_close(np.float32(outcome["result"]), network(X, WEIGHTS))
    assert outcome["log"].count(f"is SOL {release.name}, which is too old for this client") == 1
    assert site.report("status")["compiles"] == 1
