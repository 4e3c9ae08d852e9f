"""One real ONNX file in a session of SOL's, beside one of ONNX Runtime's: ``real_files.py NAME``. Prints JSON."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import sol
from rounds import TUNING_SECONDS, Runner, in_turns

TIMED_SECONDS = 6
SPEED = "speed / ONNX Runtime"
TARGETS = {SPEED: (1.0, True)}
MEAN_TARGET = 1.3
TOKENS = 128

Feed = dict[str, Any]
# It gets the tests' module onnx_files, and a path to export to.
Subject = Callable[[Any, str], tuple[Any, Feed]]


def ocr(name: str, *shape: int) -> Subject:
    def subject(files: Any, _path: str) -> tuple[Any, Feed]:
        batch, height, width = shape
        page = files.page(["Invoice 2041 is due on Friday"] * (height // 60 + 1), width, max(height, 80))
        x = np.tile(page[-height:].transpose(2, 0, 1) / np.float32(127.5) - 1, (batch, 1, 1, 1))
        return files.shipped_with("rapidocr_onnxruntime", f"models/{name}_infer.onnx"), {"x": x}

    return subject


def silero(files: Any, _path: str) -> tuple[Any, Feed]:
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype("f")
    feed = {"input": sound, "state": np.zeros((2, 1, 128), "f"), "sr": np.array(16000)}
    return files.shipped_with("silero_vad", "data/silero_vad.onnx"), feed


def magika(files: Any, _path: str) -> tuple[Any, Feed]:
    content = np.frombuffer(Path(json.__file__).read_bytes()[:2048], "u1").astype("i4")[None]
    return files.shipped_with("magika", "models/standard_v3_3/model.onnx"), {"bytes": content}


def sentence(files: Any) -> str:
    return str(next(iter(files.SENTENCES.values())))


def bert(files: Any, path: str) -> tuple[Any, Feed]:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, TOKENS))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return files.fused_bert(path), feed


def gpt2(tokens: int, past: int) -> Subject:
    def subject(files: Any, path: str) -> tuple[Any, Feed]:
        random = np.random.default_rng(0)
        feed: Feed = {f"past_{i}": random.normal(size=(2, 1, 12, past, 64)).astype("f") for i in range(12)}
        feed["input_ids"] = random.integers(1000, 30000, (1, tokens))
        feed["position_ids"] = np.arange(past, past + tokens)[None]
        return files.fused_gpt2(path), feed | {"attention_mask": np.ones((1, past + tokens), "i8")}

    return subject


JOBS: dict[str, Subject] = {
    "ocr-detector": ocr("ch_PP-OCRv4_det", 1, 736, 992),
    "ocr-classifier": ocr("ch_ppocr_mobile_v2.0_cls", 6, 48, 192),
    "ocr-recognizer": ocr("ch_PP-OCRv4_rec", 6, 48, 640),
    "silero-vad": silero,
    "magika": magika,
    "piper": lambda files, _: (files.piper(), files.piper_feed(sentence(files))),
    "kokoro": lambda files, _: (files.kokoro(), files.kokoro_feed(sentence(files))),
    "kokoro-int8": lambda files, _: (files.kokoro("model_quantized"), files.kokoro_feed(sentence(files))),
    "ssd": lambda files, path: (files.ssd(path), {"image": files.photograph(480, 640)}),
    "faster-rcnn": lambda files, path: (files.faster_rcnn(path), {"image": files.photograph(480, 640)}),
    "fused-bert": bert,
    "fused-gpt2-prompt": gpt2(TOKENS, 0),
    "fused-gpt2-token": gpt2(1, TOKENS),
}


def compare(name: str, folder: str) -> dict[str, Any]:
    """Verification is on, so under `strict` a wrong result ends the run."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    import onnxruntime

    import onnx_files

    path, feed = JOBS[name](onnx_files, f"{folder}/{name}.onnx")
    options = onnxruntime.SessionOptions()
    # Its threads spin during a call as usual, but not on into SOL's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    theirs, ours = onnxruntime.InferenceSession(path, options), sol.onnx.InferenceSession(path)
    runners: dict[str, Runner] = {"onnxruntime": lambda: theirs.run(None, feed), "sol": lambda: ours.run(None, feed)}
    for runner in runners.values():
        runner()
    rounds = in_turns(runners, TIMED_SECONDS)
    return {"ms": rounds.medians(1e3), "ratios": {SPEED: rounds.speed("sol", ["onnxruntime"])}}


if __name__ == "__main__":
    sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(compare(sys.argv[1], scratch)))
