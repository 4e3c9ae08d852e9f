"""Other people's packages and files, with SOL in ONNX Runtime's place."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import onnx_files
import sol
from harness import assert_close, counting, full, requests
from onnx_files import SENTENCES

pytestmark = pytest.mark.slow
LINES = ["Invoice 2041 is due on Friday", "Total amount 318.50", "Thank you"]


@contextlib.contextmanager
def on_sol():
    """Yields what it has added to the counters."""
    sol.onnx.install()
    try:
        with counting() as added:
            yield added
    finally:
        sol.onnx.uninstall()
    assert added["compiled_calls"] > 0 == added["eager_calls"] == added["fallback_ops"]


def test_magika_names_files():
    from magika import Magika

    def labels():
        magika, files = (
            Magika(),
            [Path(__file__), Path(json.__file__), onnx_files.shipped_with("ultralytics", "assets/bus.jpg")],
        )
        results = [
            *magika.identify_paths(files),
            magika.identify_bytes(json.dumps(dict(enumerate(LINES)), indent=2).encode()),
        ]
        return [each.output.label for each in results], np.float32([each.score for each in results])

    theirs = labels()
    with on_sol() as added:
        ours = labels()
    assert ours[0] == theirs[0] == ["python", "python", "jpeg", "json"]
    assert_close(ours[1], theirs[1])
    assert requests(added) == 1


@pytest.mark.full
def test_rapidocr_reads_pages_of_many_sizes(both_settings):
    from rapidocr_onnxruntime import RapidOCR

    pages = [onnx_files.page(LINES[: 3 - i % 3], 600 + 170 * i, 700 - 90 * i) for i in range(5)]
    theirs = [found for found, _ in map(RapidOCR(), pages)]
    with on_sol() as added:
        ours = [found for found, _ in map(RapidOCR(), pages)]
    for found, expected in zip(ours, theirs, strict=True):
        assert [line[:2] for line in found] == [line[:2] for line in expected]
    assert [text.replace(" ", "") for _, text, _ in ours[0]] == [line.replace(" ", "") for line in LINES]
    assert requests(added) == 3  # To find the lines, to turn them, and to read them.


def spoken(texts, **settings):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(onnx_files.piper())
    return [next(iter(voice.synthesize(text, SynthesisConfig(**settings)))).audio_float_array for text in texts]


def resampled(sound, rate):
    """At 16 kHz."""
    return np.interp(np.arange(0, len(sound), rate / 16000), np.arange(len(sound)), sound).astype("f")


def words_in(text):
    return re.findall("[a-z]+", text.lower())


def heard(sounds, rate):
    import transformers

    whisper = transformers.pipeline("automatic-speech-recognition", "openai/whisper-base", dtype=torch.float32)
    return [words_in(whisper(resampled(x, rate), generate_kwargs={"language": "en"})["text"]) for x in sounds]


@pytest.mark.full
def test_piper_speaks(both_settings):
    theirs = spoken(SENTENCES, noise_scale=0, noise_w_scale=0)
    with on_sol() as first:
        spoken(["Once."])
    with on_sol() as added:
        assert_close(spoken(SENTENCES, noise_scale=0, noise_w_scale=0), theirs, 2e-3)
    assert requests(added) == requests(first)
    with on_sol():
        assert heard(spoken(list(SENTENCES)[2:]), 22050) == [words_in(text) for text in list(SENTENCES)[2:]]


@pytest.mark.parametrize("opset", [full(15), full(16)])
def test_silero_finds_speech(opset, both_settings):
    from silero_vad import get_speech_timestamps, load_silero_vad

    pause = np.zeros(16000, "f")
    parts = [part for sound in spoken(SENTENCES) for part in (pause, resampled(sound, 22050))]
    audio = torch.from_numpy(np.concatenate(parts))

    def found():
        model = load_silero_vad(onnx=True, opset_version=opset)
        return get_speech_timestamps(audio, model), model.audio_forward(audio.expand(3, -1), 16000).numpy()

    theirs = found()
    with on_sol() as added:
        ours = found()
    assert ours[0] == theirs[0] and len(ours[0]) == len(SENTENCES)
    assert_close(ours[1], theirs[1])
    assert requests(added) <= 3


@pytest.mark.parametrize("name", [full("model"), full("model_quantized")])
def test_kokoro_speaks(name, both_settings):
    """It takes the phase of frequencies that have only rounding noise, so no two runtimes give the same samples."""
    feeds = list(map(onnx_files.kokoro_feed, SENTENCES.values()))
    with on_sol():
        session = onnxruntime.InferenceSession(onnx_files.kokoro(name))
        sounds = [session.run(None, feeds[0])[0][0]]
    with on_sol() as later:
        sounds += [session.run(None, feed)[0][0] for feed in feeds[1:]]
    assert heard(sounds, 24000) == list(map(words_in, SENTENCES))
    assert requests(later) == 0


def by_label(boxes, labels, scores):
    """Detections whose scores differ only by rounding may come in either order."""
    order = np.lexsort((boxes.sum(1), labels))
    return boxes[order], labels[order], scores[order]


@pytest.mark.parametrize("export", [full(onnx_files.ssd), full(onnx_files.faster_rcnn)])
def test_torchvisions_detectors(export, tmp_path):
    path = str(export(tmp_path / "m.onnx"))
    ours, theirs = sol.onnx.InferenceSession(path), onnxruntime.InferenceSession(path)

    def plans_for(*sizes):
        with counting() as added:
            for feed in ({"image": onnx_files.photograph(*size)} for size in sizes):
                found = ours.run(None, feed)
                assert len(found[0]) > 10
                assert_close(by_label(*found), by_label(*theirs.run(None, feed)), 1e-3)
        return requests(added)

    # Faster R-CNN pads its images to multiples of 32. Whether it has to, along each side, selects a plan.
    plans_for((480, 640), (427, 640), (500, 333), (612, 612), (300, 640))
    assert plans_for((640, 411), (375, 500), (333, 500), (600, 401), (400, 400), (250, 600)) == 0
