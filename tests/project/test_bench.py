"""How the benchmark and the demo turn times into figures and verdicts. Nothing here depends on how fast SOL is."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from harness import ROOT, busy_machine


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_a_ratio_survives_a_machine_that_slows_down_in_the_middle_of_a_round(module):
    rounds = module("rounds").Rounds({"peer": [2, 2, 6, 6, 6], "sol": [1, 1, 1, 3, 3]})
    assert rounds.medians() == {"peer": 6, "sol": 1}
    assert rounds.ratio("peer", "sol") == 2


def test_a_speed_is_against_the_best_rival_and_not_the_luckiest_of_each_round(module):
    rounds = module("rounds").Rounds({"a": [1, 3, 3], "b": [4, 1, 4], "c": [5, 5, 1], "sol": [1, 1, 1]})
    assert rounds.speed("sol", "abc") == 3


@pytest.mark.slow
@pytest.mark.parametrize(("speed", "status"), [(1.6, 0), (1.4, 1)])
def test_a_part_stands_alone_and_a_missed_target_fails(module, tmp_path, speed, status):
    result = {"machine": "Zen", "date": "then", "ratios": {"speed / faster of eager, torch.compile": speed}}
    stored = dict.fromkeys(module("training").TASKS, result) | {"daemon": {"machine": "Xeon"}}
    (file := tmp_path / "bench.json").write_text(json.dumps(stored))
    words = [sys.executable, ROOT / "bench/run.py", "training", "--resume", "--json", file]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.returncode, "training on Zen: geometric means" in done.stdout) == (status, True), done.stderr
    assert json.loads(file.read_text()).items() >= stored.items()


def test_the_demo_prints_no_ratio_on_a_busy_machine(module, capsys):
    with busy_machine():
        module("demo").compare_speeds(sum, max, range(100_000), len(os.sched_getaffinity(0)))
    printed = capsys.readouterr().out
    assert "The machine is busy" in printed
    assert "times as fast" not in printed
