"""sol.autotune.set_config."""

import itertools
import json
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sol
from harness import assert_matches, assert_same_training, counting, gradients_of
from sol import _native
from sol.autotune import set_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def untouched(settings):
    before = sol.config.planning
    yield
    set_config({"dataloader": {"enable": False}})
    sol.config.planning = before


def stack(*widths):
    return nn.Sequential(*(nn.Linear(narrow, wide) for narrow, wide in itertools.pairwise(widths)))


def trials_in_each_call(model, x, calls):
    fast, trials = sol.optimize(model), []
    for _ in range(calls):
        with counting() as added:
            assert_matches(fast(x), model(x))
        trials.append(added["tuning_trials"])
    return trials


def test_every_trial_falls_in_the_range():
    set_config({"kernel": {"enable": True, "tuning_range": [3, 5]}})
    model, x = stack(83, 101, 67), torch.randn(40, 83)
    trials = trials_in_each_call(model, x, 7)
    assert trials[2] > 0
    assert trials[:2] == trials[5:] == [0, 0]


def test_the_budget_is_spread_over_the_range():
    sol.config["autotuning::budget"] = 0.6
    set_config({"kernel": {"enable": True, "tuning_range": [1, 2]}})
    trials = trials_in_each_call(stack(*range(140, 150)), torch.randn(40, 140), 3)
    assert 0 < trials[0] <= 27  # Three problems at most, of nine.
    assert trials[2] == 0


def test_a_plan_that_is_first_needed_after_the_range_runs_no_trial():
    set_config({"kernel": {"enable": True, "tuning_range": [1, 1]}})
    fast = sol.optimize(stack(59, 61))
    fast(torch.randn(40, 59))
    with counting() as added:
        fast(torch.randn(3, 400, 59))
    assert (added["networks_compiled"], added["tuning_trials"]) == (1, 0)


def test_training_goes_on_through_the_range(gradients):
    set_config({"kernel": {"enable": True, "tuning_range": [2, 3]}})

    def script(optimize):
        model, x = stack(47, 53), torch.randn(70, 47)
        fast = optimize(model)
        losses = [fast(x * call).square().mean() for call in range(4)]  # Their backward passes outlast a plan.
        sum(losses).backward()
        yield losses, gradients_of(model)

    with counting() as added:
        assert_same_training(script)
    assert added["tuning_trials"] > 0


def test_kernels_that_are_not_enabled_are_not_tuned():
    sol.config["autotuning"] = True
    set_config({"kernel": {"enable": False, "tuning_range": [1, 2]}})
    assert trials_in_each_call(stack(89, 97), torch.randn(40, 89), 2) == [0, 0]


def test_the_layout_switch_changes_the_plan():
    model, x = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)), torch.randn(2, 8, 12, 12)
    sources = {}
    for enable in (True, False):
        set_config({"layout": {"enable": enable}})
        fast = sol.optimize(model)
        assert_matches(fast(x), model(x))
        sources[enable] = sol.explain(fast).source()
    assert "order [0, 2, 3, 1]" in sources[True]
    assert "order [" not in sources[False]


class Samples(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return index


def epochs(loader):
    torch.manual_seed(3)
    return [[batch.tolist() for batch in loader] for _ in range(2)]


@pytest.mark.alone
@pytest.mark.skipif(_native.usable_cores() < 2, reason="one core gets no second worker")
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_slow_data_set_gains_workers_and_keeps_its_order(own_generator):
    def loader(seconds):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return DataLoader(Samples(seconds), batch_size=2, shuffle=True, generator=generator)

    expected = epochs(loader(0))
    set_config({"dataloader": {"enable": True}})
    slow, quick = loader(0.02), loader(0)
    assert epochs(slow) == epochs(quick) == expected
    assert slow.num_workers >= 2
    assert quick.num_workers == 0


def test_a_stream_gets_no_workers_and_a_fault_stays_its_own():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    set_config({"dataloader": {"enable": True}})
    assert list(DataLoader(Stream(), batch_size=None)) == list(range(5))
    with pytest.raises(TypeError, match="str"):
        list(DataLoader(Samples("long")))


def test_none_enables_all_three_and_a_file_changes_what_it_names(tmp_path):
    plain = DataLoader.__iter__
    set_config({"layout": {"enable": False}})
    set_config()
    planning = sol.config.planning
    assert (planning.autotuning, planning.tuning_range, planning.keep_layouts) == (True, (1, 10), False)
    assert DataLoader.__iter__ is not plain
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file = tmp_path / f"{encoding}.json"
        file.write_text(json.dumps({"kernel": {"tuning_range": [2, len(encoding)]}}), encoding=encoding)
        set_config(str(file))
        assert sol.config.planning == planning._replace(tuning_range=(2, len(encoding)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is not JSON: Expecting value: line 1"),
        ('{"kernel": {"enable": True}}', "it is not JSON: Expecting value: line 1 column 23"),
        pytest.param("[" * 100_000, "it is not JSON", id="deep"),
        ("[1, 10]", "must look like"),
        ('{"kernel": true}', "kernel must look like"),
        ('{"layout": {"enable": false}, "kernels": {}}', "nearest is 'kernel'"),
        ('{"kernel": {"range": [1, 2]}}', "nearest is 'tuning_range'"),
        ('{"kernel": {"enable": "yes"}}', "true or false, not 'yes'"),
        ('{"kernel": {"enable": true, "enable": false}}', "given twice"),
        *[(f'{{"kernel": {{"tuning_range": {bad}}}}}', "a first and a last call") for bad in ("[5, 3]", "[0, 2]", "4")],
    ],
)
def test_a_malformed_file_is_named_with_the_cause_and_changes_nothing(tmp_path, text, cause):
    file, before = tmp_path / "tune.json", sol.config.planning
    file.write_text(text)
    with pytest.raises(ValueError, match=r"tune\.json") as raised:
        set_config(file)
    assert cause in str(raised.value)
    assert sol.config.planning == before


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No such file.*absent\.json"):
        set_config(tmp_path / "absent.json")
