"""Daemons that share through the remote tier."""

import contextlib
import os
import signal
import time

import pytest

from cluster import outcome_of
from fake_gpus import FakeGpus
from harness import LONG, children_of, finish, frozen, wait_for
from workstation import needs_root

pytestmark = [pytest.mark.slow, pytest.mark.daemon]

TUNED = {"autotuning": True, "autotuning::budget": 3}


def test_of_eight_machines_one_compiles_and_tunes(redis, machines):
    redis.start()
    cluster = machines(8)
    outcomes = [outcome_of(job) for job in [machine.begin(**TUNED) for machine in cluster]]
    *others, maker = sorted(outcomes, key=lambda outcome: outcome["networks_compiled"])
    assert maker["networks_compiled"] == 1 and maker["kernels_compiled"] > 0 and maker["tuning_trials"] > 0
    assert [(each["network_hits"], each["networks_compiled"]) for each in others] == [(1, 0)] * 7
    assert not any(outcome["warnings"] for outcome in outcomes)
    statuses = [machine.status() for machine in cluster]
    for counter in ("compiles", "kernels_compiled", "tuning_trials", "remote_published"):
        assert sum(status[counter] > 0 for status in statuses) == 1, counter
    assert sum(status["remote_hits"] for status in statuses) == 7
    assert redis.names("lease") == []


def test_a_fetched_plan_stays_and_can_be_explained(redis, machines):
    redis.start()
    first, second = machines(2)
    made, fetched = first.run(source=True), second.run(source=True)
    assert (fetched["network_hits"], fetched["source"]) == (1, made["source"])
    (plan,) = second.report("cache", "list")
    assert second.report("explain", plan["hash"])[0]["miss"] == "another machine compiled it"
    assert "sol_remote_hits_total" in second.solctl("status", "--prometheus").stdout
    assert not any(b"stack" in redis("get", name) for name in redis.names("entry:p"))
    redis.kill()
    again = second.run()
    assert (again["network_hits"], again["warnings"]) == (1, [])


def test_another_network_takes_the_kernels_that_it_has_in_common(redis, machines):
    redis.start()
    first, second = machines(2)
    first.run(widths=[32, 48, 64, 80])
    outcome = second.run(widths=[32, 48, 64, 80, 96])
    assert (outcome["kernel_hits"], outcome["kernels_compiled"]) == (3, 1)
    assert second.status()["remote_published"] == 2  # The new kernel, and the plan.


def test_a_plan_that_is_not_there_is_not_compiled_for_a_machine_that_only_serves(redis, machines):
    redis.start()
    first, second = machines(2)
    assert "compiling is turned off" in second.ask(compile=False)["error"]
    assert redis.names("") == []
    first.ask()
    assert second.ask(compile=False)["hit"]


def test_other_architectures_and_thread_counts_share_nothing(redis, machines):
    redis.start()
    first, second = machines(2)
    first.ask()
    for request in ({"threads": 1}, {"device": "arm64:sve"}):
        second.ask(**request)
    assert (second.status()["remote_hits"], second.status()["compiles"]) == (0, 2)


def test_only_cards_that_are_alike_share(redis, machines, tmp_path):
    redis.start()
    outcomes = []
    for machine, card in zip(machines(3), ["sm_90", "sm_75", "sm_90"], strict=True):
        (folder := tmp_path / machine.public[-8:]).mkdir()
        script = 'sol.device.set("nvidia"); sol.optimize(nn.Linear(32, 48), [torch.empty(8, 32)])'
        outcome = FakeGpus(folder, card).run(machine, script)
        outcomes.append((outcome["network_hits"], outcome["kernel_hits"]))
    assert outcomes == [(0, 0), (0, 0), (1, 0)]


@needs_root
def test_processors_of_one_architecture_share_code_and_not_tuning(redis, machines, tmp_path):
    redis.start()
    first, second = machines(2)
    (processor := tmp_path / "cpuinfo").write_text("model name\t: Another\n")
    second.prefix = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/cpuinfo && exec "$@"', processor]
    request = {"widths": [32, 48], "budget": 0}
    for autotuning in (False, True):
        first.ask(**request, autotuning=autotuning)
    tuned = second.ask(**request, autotuning=True)
    assert (tuned["hit"], tuned["kernel_hits"], tuned["kernels_compiled"]) == (False, 1, 0)
    assert second.ask(**request, autotuning=False)["hit"]


def test_a_device_that_only_a_client_vouches_for_shares_nothing(redis, machines):
    redis.start()
    (machine,) = machines(1)
    script = "import numpy, sol; sol.device.set('cpu', via='env'); sol.optimize(lambda x: -x, [numpy.ones(3)])"
    finish(machine.python("-c", script + "; print('{}')"))
    assert (machine.status()["compiles"], redis.names("")) == (1, [])


@pytest.mark.parametrize("settings", [{"signing_key": None}, {"read_only": True}])
def test_a_read_only_machine_takes_and_never_writes(redis, machines, settings):
    redis.start("--user", "reader", "on", ">word", "~sol:*", "+get")
    writer, reader = machines(2)
    reader.join([writer], url=redis.url.replace("//", "//reader:word@"), **settings)
    writer.run()
    assert reader.run()["network_hits"] == 1
    names = redis.names("")
    outcome = reader.run(widths=[8, 24])
    assert (outcome["networks_compiled"], outcome["warnings"], redis.names("")) == (1, [], names)
    assert (reader.status()["remote_read_only"], reader.status()["remote_errors"]) == (True, 0)


def test_after_a_clear_a_machine_compiles_afresh_and_leaves_the_clusters_plan_alone(redis, machines):
    redis.start()
    first, second = machines(2)
    made = first.run()
    entries = [redis("get", name) for name in redis.names("entry")]
    second.report("cache", "clear")
    second.solctl("stop")
    assert second.run()["kernels_compiled"] == made["kernels_compiled"]
    assert [redis("get", name) for name in redis.names("entry")] == entries
    second.report("cache", "clear")
    assert second.run(compile=False)["network_hits"] == 1
    first.run(widths=[8, 24])
    assert second.run(widths=[8, 24])["network_hits"] == 1


def test_half_of_a_plans_entries_are_evicted(redis, machines):
    redis.start()
    first, second, third, fourth = machines(4)
    count = first.run()["kernels_compiled"]
    redis("del", *redis.names("entry:k")[::2])
    assert second.run()["network_hits"] == 1  # A plan is whole by itself.
    redis("del", *redis.names("entry:p"))
    outcome = third.run()
    assert (outcome["kernels_compiled"], outcome["kernel_hits"], outcome["warnings"]) == (count / 2, count / 2, [])
    assert len(redis.names("entry:k")) == count
    assert fourth.run()["network_hits"] == 1


def hold_up(holder, redis, **job):
    """Returns a job whose daemon has the lease, and that daemon's process."""
    holder.report("plugins")
    pid, process = holder.status()["pid"], holder.begin(**job)
    wait_for(lambda: redis.names("lease"))
    return process, pid


def stages_of(machine):
    return [job["stage"] for job in machine.report("top")["jobs"]]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_lease_of_a_machine_that_dies_or_hangs_runs_out(redis, machines, fate):
    redis.start()
    holder, *others = machines(3, lease_time=3)
    process, pid = hold_up(holder, redis, widths=LONG)
    os.kill(pid, fate)
    process.kill()
    try:
        assert redis.names("entry") == []
        outcomes = [outcome_of(job) for job in [machine.begin(widths=LONG) for machine in others]]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        process.communicate()
    assert sorted(outcome["networks_compiled"] for outcome in outcomes) == [0, 1]


def test_a_lease_lasts_as_long_as_its_compile_and_ends_with_its_client(redis, machines):
    redis.start()
    holder, waiter = machines(2, lease_time=2)
    process, pid = hold_up(holder, redis, widths=LONG, autotuning=True, **{"autotuning::budget": 60})
    (lease,) = redis.names("lease")
    token = redis("get", lease)
    with frozen(wait_for(lambda: "tuning" in stages_of(holder) and children_of(pid))):
        waiting = waiter.begin(widths=LONG, autotuning=True, **{"autotuning::budget": 0})
        wait_for(lambda: stages_of(waiter) == ["waiting for another machine"])
        time.sleep(3)
        assert redis("get", lease) == token
        process.kill()
        process.communicate()
        outcome = outcome_of(waiting)
    assert (outcome["networks_compiled"], redis.names("lease")) == (1, [])
    assert "waiting for another machine" in outcome["log"]


def test_a_lease_that_never_ends_costs_a_bounded_wait_and_a_strangers_none(redis, machines):
    redis.start()
    first, second, third = machines(3, longest_wait=0.5)
    first.run()
    (plan,) = redis.names("entry:p")
    for machine, token, warnings in ((second, f"{first.public} 0", 1), (third, f"ed25519:{'0' * 64} 0", 0)):
        redis("del", plan)
        redis("set", plan.replace("entry", "lease"), token)
        outcome = machine.run()
        assert (outcome["networks_compiled"], outcome["log"].count("remote.longest_wait")) == (1, warnings)


def take_leases(redis, machine):
    """Has that machine's plans gone, as if it were still compiling them."""
    for plan in redis.names("entry:p"):
        redis("del", plan)
        redis("set", plan.replace("entry", "lease"), f"{machine.public} 0")


def test_waiting_for_other_machines_holds_up_no_compile(redis, machines):
    redis.start()
    first, second = machines(2)
    requests = [{"widths": [8, width]} for width in range(10, 15)]
    for request in requests:
        first.ask(**request)
    take_leases(redis, first)
    waiters = [second.start(**request) for request in requests]
    wait_for(lambda: stages_of(second) == ["waiting for another machine"] * len(requests))
    assert second.ask()["kernels_compiled"] > 0
    redis("flushall")
    assert [finish(waiter)["hit"] for waiter in waiters] == [False] * len(requests)


def test_a_job_that_has_a_plan_waits_for_a_better_one_no_longer_than_its_budget(redis, machines):
    redis.start()
    first, second = machines(2)
    assert [machine.ask(autotuning=True, budget=0)["hit"] for machine in (first, second)] == [False, True]
    take_leases(redis, first)
    answer = second.ask(autotuning=True, budget=0.2, tune_more=True)
    assert (answer["hit"], answer["tuning_trials"], answer["notices"]) == (True, 0, [])
