"""Asks the daemon for a stack of linear layers with the given widths, and prints the outcome as JSON.

The request is its argument. Without one, each line of its input is a request.
"""

import itertools
import json
import signal
import sys

from sol import _native


def trace(widths, batch):
    def tensor(number, shape):
        return {"id": number, "dtype": "f32", "shape": shape}

    inputs = [tensor(0, [["symbol", 0], widths[0]]) | {"order": [0, 1], "parameter": False}]
    calls = []
    for layer, (narrow, wide) in enumerate(itertools.pairwise(widths)):
        inputs.append(tensor(2 * layer + 1, [wide, narrow]) | {"order": [0, 1], "parameter": True})
        arguments = {"input": {"id": 2 * layer}, "weight": {"id": 2 * layer + 1}}
        calls.append({"op": "aten::linear", "arguments": arguments, "results": [tensor(2 * layer + 2, [batch, wide])]})
    outputs = [{"id": 2 * len(calls), "order": [0, 1]}]
    return json.dumps(
        {"version": 1, "symbols": [batch], "inputs": inputs, "calls": calls, "guards": [], "outputs": outputs}
    )


class Listener:
    def __init__(self):
        self.stages, self.notices = set(), set()

    def compiling(self, *_summary):
        print("compiling", flush=True)

    def progress(self, stage, _done, _total):
        self.stages.add(stage)

    def notice(self, text):
        self.notices.add(text)


def ask(widths=(32, 48, 16), batch=64, padding=0, **asked):
    model = trace(widths, batch) + " " * padding
    defaults = {"framework": "pytorch", "name": "stack", "device": "cpu", "threads": 2, "autotuning": False}
    defaults |= {"compile": True, "budget": 60, "sizes": [batch], "model": model}
    listener = Listener()
    try:
        answer = _native.compile(_native.CompileRequest(**defaults | asked), listener)
        _native.Executable(answer)
        names = ("hash", "hit", "kernels_compiled", "kernel_hits", "tuning_trials", "miss")
        outcome = {name: getattr(answer, name) for name in names}
    except _native.Error as error:
        outcome = {"error": str(error)}
    return outcome | {"stages": sorted(listener.stages), "notices": sorted(listener.notices)}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    for line in sys.argv[1:] or sys.stdin:
        print(json.dumps(ask(**json.loads(line))), flush=True)
