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


def missed(found, targets):
    return {
        name
        for name, (bound, is_floor) in targets.items()
        if name in found and (found[name] < bound if is_floor else found[name] > bound)
    }


def test_training_is_judged_by_its_mean_and_its_slowest_task(module):
    summary = module("summary")
    tasks = [{summary.SPEED: speed, summary.BFLOAT: 1.4} for speed in (1.1, 2.2)]
    assert missed(*summary.of_training(tasks, 1)) == {f"lowest {summary.SPEED}", summary.BFLOAT}
    assert missed(*summary.of_training(tasks, 0.9)) == set()
    found, _ = summary.of_training([{summary.SPEED: speed} for speed in (1, 4)], 1)  # No bfloat16 on this processor.
    assert found == pytest.approx({summary.SPEED: 2, f"lowest {summary.SPEED}": 1})


@pytest.mark.parametrize(("part", "leeway"), [("MODELS", 1), ("HELD_OUT", 0.9)])
def test_each_group_of_inference_models_has_its_own_target(module, part, leeway):
    summary = module("summary")
    good = dict.fromkeys([summary.FROZEN, summary.DEFAULT, summary.ONNX], 1.6)
    good |= {summary.TUNED: 1.05, summary.UNFROZEN: 1.07 / leeway, summary.ROOFLINE: 0.89 * leeway}
    cases = {(model, batch): good for model in getattr(module("models"), part) for batch in (1, 16)}

    def missed_with(name, value, applies):
        changed = {key: case | {name: value} if applies(*key) else case for key, case in cases.items()}
        return missed(*summary.of_inference(changed, leeway))

    assert missed_with(summary.ROOFLINE, 0.1, lambda model, batch: batch == 1 or model == "gpt2-token") == set()
    assert missed_with(summary.ROOFLINE, 0.87 * leeway, lambda _, batch: batch == 16) == {summary.TRANSFORMERS}
    assert missed_with(summary.FROZEN, 1.2, lambda model, _: "mobilenet" in model) == {summary.DEPTHWISE}
    assert missed_with(summary.FROZEN, leeway, lambda model, _: model in ("bert", "minilm")) == {
        f"lowest {summary.FROZEN}"
    }
    assert missed_with(summary.UNFROZEN, 1.09 / leeway, lambda *_: True) == {summary.UNFROZEN}


def test_training_is_not_timed_unless_it_gives_eagers_losses(module):
    require = module("training").require_eagers_losses
    require({"eager": [4.0, 3.0], "sol": [4.0, 3.001], "sol-bfloat16": [4.1, 3.1]})
    for wrong in ([4.0, 3.1], [float("nan"), 3.0]):
        with pytest.raises(SystemExit, match="the first losses of sol"):
            require({"eager": [4.0, 3.0], "sol": wrong})


def test_the_demo_prints_no_ratio_on_a_busy_machine(module, capsys):
    with busy_machine():
        module("demo").compare_speeds(sum, max, range(100_000), len(os.sched_getaffinity(0)))
    printed = capsys.readouterr().out
    assert "The machine is busy" in printed
    assert "times as fast" not in printed
