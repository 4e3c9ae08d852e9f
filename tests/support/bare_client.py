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
        {"version": 2, "symbols": [batch], "inputs": inputs, "calls": calls, "guards": [], "outputs": outputs}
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


def request_for(model, dimensions=(), device="cpu", threads=2, gpu="", **asked):
    defaults = {"framework": "pytorch", "name": "stack", "autotuning": False, "compile": True, "budget": 60}
    network, place = _native.NetworkRequest(model, list(dimensions)), _native.Place(device, threads, gpu)
    return _native.CompileRequest(network=network, place=place, **defaults | asked)


def ask(widths=(32, 48, 16), batch=64, padding=0, **asked):
    dimensions = [batch, widths[0], *(size for pair in itertools.pairwise(widths) for size in pair[::-1])]
    request = request_for(**{"model": trace(widths, batch) + " " * padding, "dimensions": dimensions} | asked)
    listener = Listener()
    try:
        answer = _native.request_plan(request, listener)
        _native.load_plan(request, answer)
        names = ("hash", "hit", "kernels_compiled", "kernel_hits", "tuning_trials", "miss")
        outcome = {name: getattr(answer, name) for name in names}
    except _native.Error as error:
        outcome = {"error": str(error)}
    return outcome | {"stages": sorted(listener.stages), "notices": sorted(listener.notices)}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    for line in sys.argv[1:] or sys.stdin:
        print(json.dumps(ask(**json.loads(line))), flush=True)
