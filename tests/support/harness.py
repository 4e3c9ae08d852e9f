import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

import sol
from sol._core import pytorch_releases

ROOT = Path(__file__).parents[2]
PYTORCH = pytorch_releases.release()
IS_NEWEST_PYTORCH = PYTORCH == pytorch_releases.NEWEST  # Which docs/operators.md describes.
BARE_CLIENT = Path(__file__).with_name("bare_client.py")
LONG = list(range(20, 60))  # Widths for bare_client.py that take a second or two to compile.


def full(*values):
    """A case of a parametrized test that only ./dev test --full runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def cases(names, **marked):
    """For a parametrized drop-in test. Each keyword is a mark, and names the case that gets it."""
    return [
        pytest.param(name, marks=[getattr(pytest.mark, mark) for mark in marked if marked[mark] == name])
        for name in names
    ]


def assert_matches(ours, theirs, share=1e-4):
    """Each float is within `share` of its tensor's largest element, and all else is equal."""
    (our_leaves, our_spec), (their_leaves, their_spec) = tree_flatten(ours), tree_flatten(theirs)
    assert our_spec == their_spec
    for a, b in zip(our_leaves, their_leaves, strict=True):
        if not torch.is_tensor(b):
            assert (type(a), a) == (type(b), b)
            continue
        largest = float(b.nan_to_num(0, 0, 0).abs().max()) if b.is_floating_point() and b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=share * largest, equal_nan=True)


def assert_close(ours, theirs, share=1e-4, floor=0):
    """As assert_matches, for the arrays of NumPy and TensorFlow."""
    if isinstance(theirs, (dict, list, tuple)):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_close(ours[key], theirs[key], share, floor)
    elif not hasattr(theirs, "dtype"):
        assert (ours is None) == (theirs is None) and ours == theirs
    else:
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        a, b = np.asarray(ours), np.asarray(theirs)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            np.testing.assert_allclose(a, b, rtol=0, atol=floor + share * np.abs(b[np.isfinite(b)]).max(initial=0))


def assert_same_training(script, share=1e-4):
    """`script` takes the function to optimize a model with, and yields what it sees."""

    def observe(optimize):
        torch.manual_seed(0)
        return [tree_map_only(torch.Tensor, lambda t: t.detach().clone(), seen) for seen in script(optimize)]

    theirs = observe(lambda model: model)
    assert theirs
    assert_matches(observe(sol.optimize), theirs, share)


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


class Lambda(torch.nn.Module):
    """Its forward is `function`, which gets the module first."""

    def __init__(self, function, **members):
        super().__init__()
        for name, member in (members | {"function": function}).items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


@contextlib.contextmanager
def counting():
    """Yields a Counter that, after the block, holds what it added to sol.stats()."""
    before, added = Counter(sol.stats()), Counter()
    yield added
    added.update(Counter(sol.stats()) - before)


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("[SOL] warning:")]


def requests(added):
    return added["networks_compiled"] + added["network_hits"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def resident_bytes():
    """This process's anonymous memory, which leaves out mapped files."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextlib.contextmanager
def frozen(pids):
    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


@contextlib.contextmanager
def interrupted_after(seconds):
    """The block must end with the KeyboardInterrupt that is raised then, as by Ctrl-C."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextlib.contextmanager
def busy_machine():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


class Site:
    """A private daemon of its own, and processes that use it."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "SOL_CWD": str(folder), "XDG_CONFIG_HOME": f"{folder} settings"}
        self.prefix = []  # Of every command.

    def configure(self, text):
        file = Path(self.env["XDG_CONFIG_HOME"], "sol/sold.toml")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def solctl(self, *words):
        return subprocess.run(
            [*self.prefix, "solctl", *words], env=self.env, capture_output=True, text=True, timeout=60, check=False
        )

    def report(self, *words):
        done = self.solctl(*words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def python(self, *words, **env):
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [*self.prefix, sys.executable, *words], env=self.env | env, stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )

    def start(self, **request):
        """A client that sends one request, with no PyTorch to import."""
        return self.python(BARE_CLIENT, json.dumps(request))

    def ask(self, **request):
        return finish(self.start(**request))

    def workers(self):
        return children_of(self.report("status")["pid"])


def children_of(pid):
    found = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError):  # Threads come and go.
            found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def finish(process):
    out, log = process.communicate(timeout=180)
    assert process.returncode == 0, log
    return json.loads(out.splitlines()[-1]) | {"log": log}
