"""Real ONNX files with inputs for them, for the tests and the benchmark."""

import functools
import importlib.util
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# Each with its phonemes.
SENTENCES = {
    "The quick brown fox jumps over the lazy dog.": "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "Hello world.": "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "This is a test of the voice.": "ðɪs ɪz ɐ tˈɛst ʌv ðə vˈɔɪs.",  # noqa: RUF001
}


def shipped_with(package, name):
    return Path(importlib.util.find_spec(package).origin).parent / name


def page(lines, width, height):
    image = Image.new("RGB", (width, height), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((30, 30 + 60 * number), line, "black", ImageFont.load_default(30))
    return np.array(image)


def photograph(height, width):
    image = Image.open(shipped_with("ultralytics", "assets/bus.jpg")).resize((width, height))
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1)) / 255


def piper():
    """Its settings are beside it."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", name + ".json")
    return hf_hub_download("rhasspy/piper-voices", name)


def piper_feed(phonemes):
    """Without noise, so that every run gives the same sound."""
    numbers = json.loads(Path(piper() + ".json").read_text())["phoneme_id_map"]
    ids = np.array([[numbers[each][0] for each in "^_" + "_".join(phonemes) + "_$"]])
    return {"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": np.float32([0, 1, 0])}


def kokoro(name="model"):
    return hf_hub_download(KOKORO, f"onnx/{name}.onnx")


@functools.cache
def _kokoro_style():
    """An average voice, without the voice files. A layer that reads the style has learned weights that are, in the
    main, its bias times the mean style. One half of the style is for the decoder, and the other for the prosody."""
    graph = onnx.load(kokoro()).graph
    stored, halves = {each.name: each for each in graph.initializer}, defaultdict(float)
    for layer in graph.node:
        if layer.op_type == "Gemm":
            weights, bias = (onnx.numpy_helper.to_array(stored[name]) for name in layer.input[1:])
            halves[layer.input[0]] += bias @ weights
    return np.concatenate([half / np.linalg.norm(half) for _, half in sorted(halves.items())])[None]


def kokoro_feed(phonemes):
    numbers = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text())["model"]["vocab"]
    ids = np.array([[0, *(numbers[each] for each in phonemes), 0]])
    return {"input_ids": ids, "style": _kokoro_style(), "speed": np.float32([1])}


class Detector(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        [found] = self.model([image])
        return found["boxes"], found["labels"], found["scores"]


def _exported(detector, spreads, path):
    """Seeded weights would find everything or nothing. So each layer in `spreads` is scaled until its outputs for a
    photograph have that deviation, and the batch norms take their statistics from it."""
    image, hooks = torch.from_numpy(photograph(480, 640)), []

    def scale(layer, inputs, output):
        factor = spreads.pop(layer) / (output - output.mean((0, *range(2, output.ndim)), True)).std()
        layer.weight.mul_(factor)
        return output * factor

    for layer in detector.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
        if layer in spreads:
            hooks.append(layer.register_forward_hook(lambda *call: scale(*call) if call[0] in spreads else None))
    with torch.no_grad():
        detector([image])
    for hook in hooks:
        hook.remove()
    axes = {"image": {1: "height", 2: "width"}}
    torch.onnx.export(Detector(detector).eval(), (image,), path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    return path


def ssd(path):
    from torchvision.models.detection import ssd300_vgg16

    torch.manual_seed(0)
    model = ssd300_vgg16(weights_backbone=None)
    classifiers, regressors = model.head.classification_head.module_list, model.head.regression_head.module_list
    for layer in classifiers:
        layer.bias.data[::91] = 9  # Most anchors are background.
    return _exported(model, dict.fromkeys(classifiers[:-1], 1.0) | dict.fromkeys(regressors[:-1], 0.5), path)


def faster_rcnn(path):
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    torch.manual_seed(0)
    model = fasterrcnn_resnet50_fpn(weights_backbone=None)
    for name, layer in model.named_modules():
        if name.endswith("bn3"):  # Deep random networks amplify rounding errors, unless their branches are small.
            layer.weight.data.fill_(0.2)
    proposer, predictor = model.rpn.head, model.roi_heads.box_predictor
    predictor.cls_score.bias.data[0] = 7
    spreads = {proposer.cls_logits: 1.0, proposer.bbox_pred: 0.2, predictor.cls_score: 1.0, predictor.bbox_pred: 0.5}
    return _exported(model, spreads, path)


def fused_bert(path):
    from transformers import AutoModel

    from onnx_transformers import export_bert, fuse

    model = AutoModel.from_pretrained("google-bert/bert-base-uncased", dtype=torch.float32)
    return fuse(export_bert(model, path), model.config)


def fused_gpt2(path):
    from transformers import AutoModelForCausalLM

    from onnx_transformers import export_gpt2, fuse

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)
    return fuse(export_gpt2(model, path), model.config)
