"""The daemon's tuner. Plans have one thread, which leaves a core for whatever else the machine does."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest

from harness import LONG, busy_machine, wait_for
from onnx_models import model_of, node

pytestmark = pytest.mark.slow

ONE = {"widths": [32, 48], "threads": 1, "autotuning": True}
RIVAL = "rows=3 vectors=1 depth=77 block=33 share=5"


def records_of(site, tmp_path):
    site.report("tuning", "export", tmp_path / "records.json")
    return json.loads((tmp_path / "records.json").read_text())["records"]


def kernel_records(site, tmp_path):
    return [record for record in records_of(site, tmp_path) if record["family"]]


def tuned(site, *options, **request):
    """Returns the network's hash and the report, however often noise gets in the way."""
    network = site.ask(**ONE | request)["hash"]
    done = wait_for(lambda: (done := site.solctl("tune", network, "--json", *options)).returncode == 0 and done)
    return network, json.loads(done.stdout)[0]


def schedules_of(site, network):
    return [kernel["schedule"] for plan in site.report("explain", network) for kernel in plan["kernels"]]


def importing(site, tmp_path, records):
    file = tmp_path / "edited.json"
    file.write_text(json.dumps({"format": "SOL tuning records", "version": 1, "records": records}))
    return site.solctl("tuning", "import", file, "--json")


@pytest.mark.alone
def test_solctl_tune_goes_deeper_once(site, tmp_path):
    first = site.ask(**ONE)
    network, report = tuned(site)
    (record,) = kernel_records(site, tmp_path)
    assert (report["problems"], report["unfinished"], record["effort"]) == (1, 0, "deep")
    assert len(record["trials"]) > first["tuning_trials"] > 1
    (contest,) = [record for record in records_of(site, tmp_path) if not record["family"]]
    assert {trial["schedule"] for trial in contest["trials"]} == {"", "heuristic schedules", "other layouts"}
    assert site.report("tune", network)[0]["trials"] == 0
    assert site.ask(**ONE)["hit"]


@pytest.mark.alone
def test_an_exhaustive_search_goes_on_where_it_was_interrupted(site, tmp_path):
    # One matmul may have a single round of schedules left, as on AVX2. Of five, four have theirs still to come.
    request = {"widths": [2048, 384, 1024, 192, 1536, 288], "batch": 96}
    network, _ = tuned(site, **request)

    def tried():
        return {
            each["problem"]: [trial["schedule"] for trial in each["trials"]] for each in kernel_records(site, tmp_path)
        }

    def count(schedules):
        return sum(map(len, schedules.values()))

    deep = tried()
    with subprocess.Popen(["solctl", "tune", network, "--exhaustive"], env=site.env) as search:
        wait_for(lambda: count(tried()) > count(deep))
        search.send_signal(signal.SIGTERM)
    site.solctl("stop")
    some = tried()
    tuned(site, "--exhaustive", **request)
    assert [record["effort"] for record in kernel_records(site, tmp_path)] == ["exhaustive"] * 5
    for problem, schedules in tried().items():
        assert schedules[: len(some[problem])] == some[problem]
        assert len(set(schedules)) == len(schedules)
    assert count(tried()) > count(some)


def test_a_time_limit_ends_the_search(site):
    network = site.ask(**ONE, budget=0)["hash"]
    assert site.report("tune", network, "--time", "0s")[0]["unfinished"] == 1
    assert site.solctl("tune", network, "--time", "soon").returncode == 2


def test_what_cannot_be_tuned_says_why(site):
    done = site.solctl("tune", site.ask()["hash"])
    assert (done.returncode, 'sol.config["autotuning"]' in done.stderr) == (1, True)
    assert "solctl cache list" in site.solctl("tune", "zz").stderr


def test_a_busy_machine_gives_a_provisional_record_without_a_winner(site, tmp_path):
    with busy_machine():
        answer = site.ask(**ONE | {"threads": os.cpu_count()})
    assert answer["tuning_trials"] > 0
    assert site.report("cache", "stats")["tuning_records"] == 1
    assert schedules_of(site, answer["hash"]) == ["heuristic"]
    assert records_of(site, tmp_path) == []


@pytest.mark.alone
def test_an_idle_daemon_finishes_the_tuning(site, tmp_path):
    site.configure('tune_when_idle_for = "1s"')
    assert site.ask(**ONE, budget=0)["tuning_trials"] == 0
    log = next(site.folder.rglob("sold.log"))
    wait_for(lambda: "while idle" in log.read_text() and "provisionally" not in log.read_text().splitlines()[-2])
    assert [record["effort"] for record in records_of(site, tmp_path)] == ["likely"]
    assert site.ask(**ONE)["hit"]


@pytest.mark.alone
def test_idle_tuning_yields_to_a_request(site):
    def stages():
        return [job["stage"] for job in site.report("top")["jobs"]]

    site.configure('tune_when_idle_for = "1s"')
    site.ask(**ONE | {"widths": LONG}, budget=0)
    log = next(site.folder.rglob("sold.log"))
    wait_for(lambda: "tuned matmul" in log.read_text())
    assert stages() == ["tuning while idle"]
    assert "error" not in site.ask()
    wait_for(lambda: not stages())
    assert log.read_text().count("tuned matmul") < len(LONG) // 2


@pytest.mark.alone
def test_records_move_as_json_and_the_nearest_one_starts_the_next_search(site, tmp_path):
    network, _ = tuned(site)
    (record,) = kernel_records(site, tmp_path)
    assert json.loads(importing(site, tmp_path, [record]).stdout) == {"added": 0, "present": 1, "too_large": 0}
    site.solctl("cache", "clear", "--all")
    far = record | {"problem": "far", "extents": [9999] * len(record["extents"]), "winner": RIVAL.replace("77", "99")}
    assert json.loads(importing(site, tmp_path, [record | {"winner": RIVAL}, far]).stdout)["added"] == 2
    assert site.ask(**ONE)["tuning_trials"] == 0
    assert schedules_of(site, network) == [RIVAL]

    tuned(site, widths=[32, 64])
    (near,) = [each for each in kernel_records(site, tmp_path) if each["problem"] not in (record["problem"], "far")]
    assert [trial["schedule"] for trial in near["trials"]][:2] == ["", RIVAL]

    site.solctl("cache", "clear", "--all")
    importing(site, tmp_path, [record | {"winner": "rows=999"}])
    assert "error" not in site.ask(**ONE)
    assert schedules_of(site, network) == ["heuristic"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threads": "2"}, '"threads" must be a whole number'),
        ({"winner": 3}, '"winner" must be a text'),
        ({"target": "x86"}, '"target" must be a device and an architecture'),
        ({"trials": [7]}, '"schedule" must be a text'),
        ({"effort": "great"}, '"effort" must be one of'),
    ],
)
def test_an_import_takes_nothing_of_a_file_with_a_bad_record(site, tmp_path, change, cause):
    good = {"problem": "p", "model": "m", "schedules": 1, "target": "x86:avx2", "threads": 2, "winner": ""}
    done = importing(site, tmp_path, [good, good | change])
    assert (done.returncode, f"edited.json: record 2: {cause}" in done.stderr) == (1, True), done.stderr
    assert site.report("cache", "stats")["tuning_records"] == 0


def test_files_that_are_not_exports(site, tmp_path):
    file = tmp_path / "records.json"
    assert "No such file" in site.solctl("tuning", "import", file).stderr
    newer = '{"format": "SOL tuning records", "version": 2, "records": []}'
    for text, cause in {"": "not JSON", "{}": "not a file from", "[" * 9999: "nested", newer: "reads 1"}.items():
        file.write_text(text)
        assert cause in site.solctl("tuning", "import", file).stderr


@pytest.mark.alone
def test_an_onnx_file_is_tuned_by_its_name(site, tmp_path):
    weights = {"w": np.ones((32, 48), "f")}
    model = model_of([node("MatMul", "x w", "y")], {"x": ["rows", 32]}, {"y": None}, weights)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    words = ("tune", tmp_path / "m.onnx", "--shape", "x=16,32", "--threads", "1")
    wait_for(lambda: site.solctl(*words).returncode == 0)
    assert kernel_records(site, tmp_path)


@pytest.mark.alone
def test_records_reach_other_machines_unless_they_are_provisional(redis, machines):
    redis.start()
    first, second = machines(2)
    # With more threads than cores, a trial is provisional.
    assert first.ask(autotuning=True, widths=[32, 48], threads=2 * os.cpu_count())["tuning_trials"] > 0
    assert (len(redis.names("entry:p")), redis.names("entry:t")) == (1, [])
    network = first.ask(**ONE)["hash"]
    wait_for(lambda: first.solctl("tune", network, "--time", "1s").returncode == 0 and redis.names("entry:t"))
    redis("del", *redis.names("entry:p"))
    taken = second.ask(**ONE)
    assert (taken["hit"], taken["tuning_trials"]) == (False, 0)


@pytest.mark.alone
def test_one_idle_machine_finishes_the_tuning_for_the_cluster(redis, machines):
    redis.start()
    cluster = machines(2)
    assert [machine.ask(**ONE, budget=0)["hit"] for machine in cluster] == [False, True]
    for machine in cluster:
        machine.join(cluster, top='tune_when_idle_for = "1s"').ask(**ONE)
        wait_for(lambda machine=machine: re.search(r"(?<!provisionally)\n.*while idle", machine.log()))
    assert [machine.status()["tuning_trials"] > 0 for machine in cluster] == [True, False]


@pytest.mark.alone
def test_a_shallower_search_does_not_replace_the_clusters_plan(redis, machines):
    redis.start()
    first, second = machines(2)
    network, _ = tuned(first)
    (name,) = redis.names("entry:p")
    deep = redis("get", name)
    assert second.ask(**ONE)["hit"]
    redis("del", *redis.names("entry:t"))
    assert second.report("tune", network, "--time", "0s")[0]["unfinished"] == 1
    assert redis("get", name) == deep
