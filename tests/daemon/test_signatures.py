"""Keys, and what a daemon takes from the remote tier and from an export."""

import json
import random
import shutil
import stat
from pathlib import Path

import pytest

from harness import ROOT
from protocol import convert

pytestmark = pytest.mark.slow

# The same kernels' shapes as the usual job's, and another result.
ALIKE = [32, 48, 64, 80, 17]


def edited(entry, change):
    """Has `change` edit the entry's message as JSON."""
    schema = ROOT / "cache/store/records.capnp"
    message = json.loads(convert("binary:json", "Exported", entry, schema))
    change(message["entries"][0])
    return convert("json:binary", "Exported", json.dumps(message).encode(), schema)


def flip_code(entry):
    entry["record"]["value"][-200] ^= 1


def unsign(entry):
    del entry["signer"], entry["signature"]


def test_keys_are_made_once_and_shown(site, tmp_path):
    file = tmp_path / "a key"
    public = site.report("keys", "generate", file)["public"]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "exists already" in site.solctl("keys", "generate", file).stderr
    file.write_text(f"\ufeff{file.read_text()}\r\n")
    assert site.report("keys", "show", file) == {"public": public}
    assert site.report("keys", "show") == {"public": None, "trusted": []}
    other = site.report("keys", "generate", tmp_path / "other")["public"]
    site.solctl("stop")
    site.configure(f'[remote]\nsigning_key = "{file}"\ntrusted_keys = ["{other}"]')
    assert site.report("keys", "show") == {"public": public, "trusted": [other]}
    file.chmod(0o644)
    assert "every user can read" in site.solctl("keys", "show", file).stderr


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda own, _: edited(own, flip_code), "has been altered since it was signed"),
        (lambda own, _: edited(own, unsign), "is not signed"),
        (lambda _, other: other, "is filed under another entry's key"),
        (lambda own, _: own[:-8], "is malformed"),
    ],
    ids=["altered", "unsigned", "misfiled", "cut short"],
)
def test_bad_entries_are_refused_and_made_good(redis, machines, spoil, cause):
    redis.start()
    first, second, third = machines(3)
    first.run(widths=ALIKE)
    others = {name[:13]: redis("get", name) for name in redis.names("entry")}
    redis("flushall")
    first.report("cache", "prune", "--keep", "0")
    count = first.run()["kernels_compiled"]
    kernels = redis.names("entry:k")
    others |= {name: redis("get", kernels[place - 1]) for place, name in enumerate(kernels)}
    for name in redis.names("entry"):
        redis("set", name, last=spoil(redis("get", name), others.get(name) or others[name[:13]]))

    outcome = second.run()
    (warning,) = outcome["warnings"]
    assert cause in warning
    assert (outcome["networks_compiled"], outcome["kernels_compiled"], outcome["kernel_hits"]) == (1, count, 0)
    assert (second.status()["remote_hits"], second.status()["remote_refused"]) == (0, count + 1)
    assert third.run()["network_hits"] == 1


def test_a_signature_covers_every_field(redis, machines):
    def rename(entry):
        entry["record"]["fields"][0]["value"] = "0" * 64

    redis.start()
    first, second = machines(2)
    first.ask()
    (name,) = redis.names("entry:p")
    good = redis("get", name)
    changes = [{"name": "x"}, {"sketch": "x"}, {"seconds": 7}, {"made": "7"}, {"tunedOn": "x"}]
    edits = [rename, *[lambda entry, change=change: entry.update(change) for change in changes]]
    edits += [lambda entry, key=key: entry["record"][key].pop() for key in ("parts", "recipe")]
    for edit in edits:
        redis("set", name, last=edited(good, edit))
        assert "altered" in second.ask(compile=False)["error"]
    rng = random.Random(0)
    for _ in range(5):  # In the middle, which is the plan's image.
        place = rng.randrange(len(good) // 3, len(good) // 2)
        redis("set", name, last=good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        assert "refused" in second.ask(compile=False)["error"]
    redis("set", name, last=edited(good, lambda entry: None))
    assert second.ask(compile=False)["hit"]


def test_a_daemon_takes_only_the_keys_that_it_lists(redis, machines):
    redis.start()
    stranger, wary, keyless = machines(3)
    stranger.run()
    for machine in (keyless.join([], signing_key=None), wary.join([keyless])):
        outcome = machine.run()
        assert (outcome["networks_compiled"], outcome["kernel_hits"]) == (1, 0)
        assert f"signed by {stranger.public}, which remote.trusted_keys lacks" in outcome["warnings"][0]
    assert "takes nothing" in keyless.solctl("doctor").stdout


def test_exports_have_the_same_signatures(machines, tmp_path):
    signer, plain, taker = machines(3, url=None)
    signed, unsigned = tmp_path / "signed", tmp_path / "unsigned"
    for machine, file in ((signer, signed), (plain.join([], url=None, signing_key=None), unsigned)):
        machine.run()
        count = machine.report("cache", "export", file)["exported"]
    for machine, file, cause in [(taker, unsigned, "is not signed"), (plain, signed, signer.public)]:
        machine.report("cache", "clear")
        done = machine.solctl("cache", "import", file)
        assert (done.returncode, cause in done.stderr, machine.status()["store_entries"]) == (1, True, 0)
        assert machine.report("cache", "import", file, "--unverified")["added"] == count
    taker.report("cache", "clear")
    assert taker.join([signer], url=None, signing_key=None).report("cache", "import", signed)["added"] == count
    assert taker.run(compile=False)["network_hits"] == 1


def test_no_worker_can_read_a_secret(site, installation, tmp_path):
    """Not even in a folder that workers read, as they do /etc."""
    copy = Path(shutil.copytree(installation, tmp_path / "copy"))
    plugins = copy / "lib/plugins"
    shutil.move(copy / "test-plugins/sol_framework_faulty.so", plugins)
    site.env |= {"PATH": f"{copy}/bin:{site.env['PATH']}", "XDG_CONFIG_HOME": str(plugins)}
    site.report("keys", "generate", plugins / "key")
    site.configure(f'[remote]\nurl = "unix://:word@{tmp_path}/absent"\nsigning_key = "../key"')
    site.report("plugins")

    def readable(file):
        return "read" in site.ask(framework="faulty", model=f"try {plugins / file}")["error"].split()

    assert [readable(file) for file in ("sol_device_cpu.so", "key", "sol/sold.toml")] == [True, False, False]
