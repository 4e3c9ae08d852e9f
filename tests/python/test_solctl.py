import subprocess

import pytest

import sol
from support import alive


def test_status_and_stop_start_no_daemon(site):
    assert site.solctl("stop").returncode == 0
    status = site.solctl("status")
    assert (status.returncode, status.stdout) == (1, "")
    assert "no daemon is running" in status.stderr
    assert not site.folder.exists()


def test_stop_returns_once_the_daemon_has_gone(site):
    assert {plugin["name"]: plugin["kind"] for plugin in site.report("plugins")} == {
        "cpu": "device",
        "pytorch": "framework",
    }
    status = site.report("status")
    assert status["version"] == sol.__version__
    assert status["store"].startswith(str(site.folder))
    assert site.solctl("stop").returncode == 0
    assert not alive(status["pid"])


def test_devices(site):
    (device,) = site.report("devices")
    assert device["available"]
    assert device["architecture"] in site.solctl("devices").stdout


def test_the_cache_is_listed_counted_and_cleared(site):
    name = "net\x1b[2J\x9b\nwork"
    network = site.ask(name=name)["hash"]
    assert [(plan["hash"], plan["name"]) for plan in site.report("cache", "list")] == [(network, name)]
    assert site.solctl("cache", "list").stdout.splitlines()[1].split()[:2] == [network[:8], r"net\x1b[2J\x9b\x0awork"]
    counts = site.report("cache", "stats")
    assert [counts[kind] for kind in ("requests", "networks", "plans", "kernels")] == [1, 1, 1, 2]
    assert site.solctl("cache", "clear").returncode == 0
    assert site.report("cache", "stats")["bytes"] == 0
    assert site.ask()["kernels_compiled"] == 2


@pytest.mark.parametrize("words", [[], ["statsu"], ["cache"], ["cache", "wipe"], ["status", "--yaml"]])
def test_wrong_usage_exits_with_2_and_names_the_word(site, words):
    done = site.solctl(*words)
    assert done.returncode == 2
    assert (words[-1] if words not in ([], ["cache"]) else "subcommand") in done.stderr


@pytest.mark.parametrize("command", [["sold"], ["solctl"], ["solctl", "stop"], ["solctl", "cache", "list"]])
def test_help(command):
    assert "Usage:" in subprocess.check_output([*command, "--help"], text=True)
