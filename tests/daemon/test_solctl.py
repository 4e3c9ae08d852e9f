import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest

import sol
from harness import ROOT, alive, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.daemon]


def test_status_and_stop_start_no_daemon(site):
    assert site.solctl("stop").returncode == 0
    status = site.solctl("status")
    assert (status.returncode, status.stdout) == (1, "")
    assert "no daemon is running" in status.stderr
    assert not site.folder.exists()


def test_stop_returns_once_the_daemon_has_gone(site):
    assert {plugin["name"]: plugin["kind"] for plugin in site.report("plugins")} == {
        **dict.fromkeys(["amd", "cpu", "intel", "nvidia", "opencl", "ve", "vulkan"], "device"),
        **dict.fromkeys(["numpy", "onnx", "pytorch", "tensorflow"], "framework"),
    }
    status = site.report("status")
    assert status["version"] == sol.__version__
    assert status["store"].startswith(str(site.folder))
    assert site.solctl("stop").returncode == 0
    assert not alive(status["pid"])


def test_devices(site):
    devices = site.report("devices")
    assert [device["name"] for device in devices[1:]] == ["amd", "intel", "nvidia", "opencl", "ve", "vulkan"]
    for device in devices:
        assert device["available"] or device["name"] in ("amd", "intel", "nvidia", "ve")
        assert device["architecture" if device["available"] else "reason"] in site.solctl("devices").stdout


def test_the_cache_is_listed_counted_and_cleared(site):
    name = "net\x1b[2J\x9b\nwork"
    network = site.ask(name=name)["hash"]
    assert [(plan["hash"], plan["name"]) for plan in site.report("cache", "list")] == [(network, name)]
    assert site.solctl("cache", "list").stdout.splitlines()[1].split()[:2] == [network[:8], r"net\x1b[2J\x9b\nwork"]
    counts = site.report("cache", "stats")
    assert [counts[kind] for kind in ("requests", "networks", "plans", "kernels")] == [1, 1, 1, 2]
    assert site.solctl("cache", "clear").returncode == 0
    assert site.report("cache", "stats")["bytes"] == 0
    assert site.ask()["kernels_compiled"] == 2


def test_show_has_the_plans_and_the_graph(site):
    network = site.ask()["hash"]
    site.ask(threads=3)
    shown = site.report("cache", "show", network[:6])
    assert sorted((plan["threads"], plan["autotuning"]) for plan in shown["plans"]) == [(2, "off"), (3, "off")]
    assert shown["graph"].startswith("%0 = input : f32[#0, 32]")
    assert shown["graph"] in site.solctl("cache", "show", network).stdout
    site.ask(widths=[3, 4])
    assert "several networks" in site.solctl("cache", "show", "").stderr


def test_prune_takes_the_oldest(site):
    site.ask(widths=[3, 4])
    kept = site.report("cache", "stats")["bytes"]
    site.ask(widths=[5, 6]), site.ask(widths=[3, 4])
    assert site.report("cache", "prune")["pruned"] == 0
    assert site.report("cache", "prune", "--keep", str(kept))["pruned"] == 4
    assert site.report("cache", "stats")["kernels"] == 1
    assert "needs a unit" in site.solctl("cache", "prune", "--unused-for", "30").stderr
    assert site.ask(widths=[3, 4], compile=False)["hit"]
    assert "not in the cache" in site.ask(widths=[5, 6], compile=False)["error"]
    site.report("cache", "prune", "--unused-for", "0 min")
    assert site.report("cache", "stats")["bytes"] == 0


def test_an_export_brings_back_plans_kernels_and_tuning(site, tmp_path):
    file = tmp_path / "my cache"
    site.ask(autotuning=True)
    before, count = site.report("cache", "stats"), site.report("cache", "export", file)["exported"]
    site.solctl("cache", "clear")
    assert site.report("cache", "import", file) == {"added": count, "present": 0, "too_large": 0}
    assert site.report("cache", "import", file)["present"] == count
    assert site.report("cache", "stats") == before
    assert site.ask(autotuning=True)["hit"]
    assert site.ask(widths=[48, 16], autotuning=True)["tuning_trials"] == 0


def test_nothing_is_taken_from_a_bad_export(site, tmp_path):
    file = tmp_path / "export"
    site.ask()
    site.report("cache", "export", file)
    whole = file.read_bytes()
    site.solctl("cache", "clear")
    for content, cause in [
        (whole[:-1], "cut short"),
        (whole[:-68], "cut short"),
        (whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:], "checksum"),
        (whole * 2, "after its end"),
        (whole.replace(b"\n", b"\r\n"), "copied as text"),
        (whole.replace(b"export 1", b"export 2", 1), "newer release"),
        (b"", "was not written by"),
    ]:
        file.write_bytes(content)
        done = site.solctl("cache", "import", file)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert site.report("cache", "stats")["bytes"] == 0
    assert "No such file" in site.solctl("cache", "export", tmp_path / "absent/export").stderr


def test_top_and_the_metrics_count_hits_and_the_time_saved(faulty):
    faulty.ask(), faulty.ask(), faulty.ask(), faulty.ask()
    waiting = [faulty.start(framework="faulty", model="hang", name="slow\x1b") for _ in range(2)]
    wait_for(lambda: [job["waiters"] for job in faulty.report("top")["jobs"]] == [2])
    assert re.search(r"hit rate 75%: 3 hits, 1 compiles.*saved.*slow\\x1b", faulty.solctl("top").stdout, re.S)
    text = faulty.solctl("status", "--prometheus").stdout
    metrics = {name: float(value) for name, value in re.findall(r"^(sol_\w+) (\S+)$", text, re.M)}
    assert len(metrics) == text.count("# TYPE") == len(text.splitlines()) / 3
    assert (metrics["sol_hits_total"], metrics["sol_jobs"]) == (3, 2)
    assert metrics["sol_saved_seconds_total"] == pytest.approx(3 * metrics["sol_compile_seconds_total"])
    for client in waiting:
        client.kill()


def test_top_redraws_a_terminal_until_it_is_interrupted(site):
    ours, theirs = pty.openpty()
    with subprocess.Popen(["solctl", "top"], env=site.env, stdout=theirs) as top:
        screen = b""
        while screen.count(b"no jobs") < 2:
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGTERM)
    os.close(ours), os.close(theirs)
    assert screen.count(b"\x1b[H") == 2


def test_doctor_fails_and_says_why(site, installation):
    assert {check["check"] for check in site.report("doctor")} >= {"client", "daemon", "confinement", "store"}
    site.solctl("stop")
    site.env["SOL_PLUGIN_PATH"] = str(installation / "test-plugins")
    done = site.solctl("doctor")
    assert done.returncode == 1
    assert re.search(r"plugin outdated +no +.*ABI version 0", done.stdout)
    site.solctl("stop")
    site.configure("wokers = 2")
    assert re.search(r"daemon +no +.*sold.toml, line 1", site.solctl("doctor").stdout)


def words_after(*typed):
    return subprocess.check_output(["solctl", "--complete", *typed], text=True).split()


def test_the_manual_pages_name_every_command_option_and_setting():
    def page(name):
        return Path(ROOT, "packaging/man", name).read_text().replace("\\-", "-")

    commands = [[word] for word in words_after()]
    commands += [[group, word] for group in ("cache", "keys") for word in words_after(group)]
    assert {word for typed in commands for word in words_after(*typed) if word not in page("solctl.1")} == set()
    options = re.findall(r"--[a-z-]+", subprocess.check_output(["sold", "--help"], text=True))
    assert [option for option in options if option not in page("sold.8")] == []
    keys = re.findall(r"^\S*?(\w+) ", subprocess.check_output(["sold", "--check-config"], text=True), re.M)
    assert len(keys) > 10
    docs = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("administration", "cluster"))
    for text in (page("sold.toml.5"), docs):
        assert [key for key in keys if key not in text] == []


def test_bash_completes_commands_and_options():
    def offered(*typed):
        script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _$1 "$1" "${@: -1}" "${@: -2:1}"'
        command = ["bash", "-c", script + '; echo "${COMPREPLY[@]}"', ROOT / "packaging/completion/solctl.bash", *typed]
        return subprocess.check_output(command, text=True).split()

    assert offered("solctl", "st") == ["status", "stop"]
    assert offered("solctl", "cache", "prune", "--k") == ["--keep"]
    assert offered("solctl", "cache", "import", "") == []
    assert offered("sold", "--sh") == ["--shared"]


@pytest.mark.parametrize(
    "words", [[], ["statsu"], ["cache"], ["cache", "wipe"], ["status", "--yaml"], ["cache", "prune", "--keep", "lots"]]
)
def test_wrong_usage_exits_with_2_and_names_the_word(site, words):
    done = site.solctl(*words)
    assert done.returncode == 2
    assert (words[-1] if words not in ([], ["cache"]) else "subcommand") in done.stderr


@pytest.mark.parametrize("command", [["sold"], ["solctl"], ["solctl", "stop"], ["solctl", "cache", "list"]])
def test_help(command):
    assert f"{' '.join(command)} [OPTIONS]" in subprocess.check_output([*command, "--help"], text=True)
