"""usage: seeds.py FOLDER NAME... Makes each fuzzer's first inputs from real recordings, and a real daemon's export."""

import ctypes
import functools
import json
import struct
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import sol
from bare_client import trace
from protocol import compile_request, current_hello, framed
from sol import _native

X, IMAGE, INDEX = torch.randn(3, 4, 6), torch.randn(2, 4, 6, 6), torch.tensor([2, 0, 1])
CALLS = [
    (nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Dropout()), IMAGE),
    (nn.Sequential(nn.ConvTranspose2d(4, 2, 2, 2), nn.GroupNorm(1, 2), nn.AdaptiveAvgPool2d(5)), IMAGE),
    (nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 2), nn.GELU()), INDEX),
    (nn.GRU(6, 2).requires_grad_(False), X),
    (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).softmax(1), X),
    (lambda x: torch.cat(x.split(2, 2), 1).permute(2, 0, 1)[1:, ::2].reshape(-1, 2).flip(0), X),
    (lambda x: F.interpolate(F.pad(x, (1, 2, 0, 1), "reflect"), scale_factor=1.5, mode="bilinear"), IMAGE),
    (lambda x: (x.sort(1)[0].cumsum(2).var(0), x.topk(2)[1], x.amax((0, 1)), x.roll(1, 0).tril()), X),
    (lambda x, i: x[i].index_add(0, i, x).gather(0, i.view(3, 1, 1)), X, INDEX),
    (lambda x, i: F.cross_entropy(x.flatten(1), i, label_smoothing=0.1), X, INDEX),
    (lambda x: torch.einsum("bij,bkj->bik", x, x).clone().add_(torch.arange(4)).clamp(0, 1).unfold(1, 2, 1), X),
    (lambda x: (F.avg_pool2d(x, 2, 1, 1).repeat(1, 2, 1, 1), F.unfold(x, 2), F.pixel_shuffle(x, 2)), IMAGE),
]


class Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def requests_of(work):
    """What it has the daemon parse."""
    models, original = [], _native.NetworkRequest

    def noting(model, *rest):
        models.append(json.dumps(json.loads(model), separators=(",", ":")).encode())
        return original(model, *rest)

    _native.NetworkRequest = noting
    sol.config["autotuning"] = sol.config["verify"] = False
    work()
    _native.NetworkRequest = original
    return models


@functools.cache
def recorded_traces():
    return requests_of(lambda: [sol.optimize(model)(*arguments) for model, *arguments in CALLS])


def onnx_models():
    """The smallest node test of each set of operators, as a file and as segments."""
    from onnx_nodes import numeric_cases, refusal_of

    by_size = sorted(numeric_cases(), key=lambda case: -case.model.ByteSize())
    cases = {frozenset(node.op_type for node in case.model.graph.node): case for case in by_size}.values()
    return [case.model.SerializeToString() for case in cases] + requests_of(lambda: list(map(refusal_of, cases)))


def tensorflow_segments():
    from tensorflow_samples import SAMPLES, arguments_of

    return requests_of(lambda: [sol.optimize(function)(*arguments_of(function)) for function in SAMPLES.values()])


def parsed(text):
    """Through the plugin's C ABI."""
    plugin = ctypes.CDLL(str(Path(sol.__file__).parent / "lib/plugins/sol_framework_pytorch.so"))
    plugin.sol_framework_plugin.restype = ctypes.POINTER(ctypes.c_void_p)
    parse = ctypes.CFUNCTYPE(ctypes.c_int, Bytes, ctypes.c_void_p)(plugin.sol_framework_plugin()[4])
    parts = []
    write = ctypes.CFUNCTYPE(None, ctypes.c_void_p, Bytes)(lambda _, b: parts.append(ctypes.string_at(b.data, b.size)))
    sink = (ctypes.c_void_p * 3)(24, None, ctypes.cast(write, ctypes.c_void_p))
    parse(Bytes(ctypes.cast(text, ctypes.c_void_p), len(text)), sink)
    return b"".join(parts)


def exports(folder):
    sol.cache.clear()
    sol.config["autotuning"], sol.config["autotuning::budget"] = True, 1
    with torch.no_grad():
        sol.optimize(torch.neg)(X)
    subprocess.run(["solctl", "cache", "export", folder / "export"], check=True, capture_output=True)
    whole = (folder / "export").read_bytes()
    rest = whole.partition(b"\n")[2]
    return [whole, rest[4 : 4 + struct.unpack_from("<I", rest)[0]]]


def conversations():
    compiling = compile_request(trace([2, 3], 1))
    questions = [{"explain": ""}, {"show": ""}, {"source": "k" + "0" * 64}, {"verify": None}, {"exportAfter": ""}]
    questions += [{"report": topic} for topic in ("status", "plugins", "cacheList", "cacheStats", "activity", "health")]
    questions += [{"prune": {"unusedSeconds": 1, "keepBytes": 9999}}, {"clearCache": "job"}, {"stop": None}]
    questions += [{"importBatch": [0] * 8}, {"report": "devices", "all": True}]
    return [current_hello() + message for message in (compiling, *map(framed, questions))]


if __name__ == "__main__":
    torch.manual_seed(0)
    root = Path(sys.argv[1])
    seeds = {
        "trace": recorded_traces,
        "graph": lambda: map(parsed, recorded_traces()),
        "import": lambda: exports(root),
        "onnx": onnx_models,
        "protocol": conversations,
        "tensorflow": tensorflow_segments,
    }
    for name in sys.argv[2:]:
        (root / name).mkdir(exist_ok=True)
        for number, seed in enumerate(seeds[name]()):
            (root / name / f"seed-{number}").write_bytes(seed)
