"""Whole models beside ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch

import onnx_files
import sol
from harness import Lambda, assert_close, counting
from onnx_models import in_onnx_runtime, plans_for

pytestmark = pytest.mark.full
RANDOM = np.random.default_rng(0)


def download(*names):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(*names)


def pretrained(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def exported(model, example, axes, dynamo, path):
    sizes = {"dynamic_shapes": {"args": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)}}
    how = sizes if dynamo else {"dynamic_axes": {"x": {axis: f"size{axis}" for axis in axes}}}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **how)
    return path


def tokens():
    return [RANDOM.integers(1000, 30000, shape) for shape in ((1, 9), (3, 40), (2, 1), (5, 17))]


def test_minilm():
    masks = [(np.arange(x.shape[1]) <= 7 * np.arange(len(x))[:, None] + 3).astype(np.int64) for x in tokens()]
    calls = [(x, mask, x % 2) for x, mask in zip(tokens(), masks, strict=True)]
    assert plans_for(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), calls) == 1


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_classifiers_from_both_exporters(name, dynamo, tmp_path):
    model = Lambda(lambda self, x: self.inner(x).logits, inner=pretrained("AutoModelForImageClassification", name))
    path = exported(model, torch.randn(2, 3, 224, 224), [0], dynamo, tmp_path / "m.onnx")
    assert plans_for(path, [[RANDOM.normal(size=(n, 3, 224, 224)).astype("f")] for n in (1, 3, 2)]) == 1


def test_gpt2(tmp_path):
    inner = pretrained("AutoModelForCausalLM", "openai-community/gpt2")
    model = Lambda(lambda self, x: self.inner(x, use_cache=False).logits, inner=inner)
    path = exported(model, torch.ones(2, 5, dtype=torch.long), [0, 1], True, tmp_path / "m.onnx")
    assert plans_for(path, [[x] for x in tokens()]) == 1


def test_a_piper_voice_speaks():
    path = onnx_files.piper()
    ours, theirs = sol.optimize(path), in_onnx_runtime(onnx.load(path))
    for phonemes in list(onnx_files.SENTENCES.values())[1:]:
        ids, length, without_noise = onnx_files.piper_feed(phonemes).values()
        assert_close(ours(ids, length, without_noise), theirs(ids, length, without_noise), 1e-3)
        sound = ours(ids, length, np.float32([0.667, 1, 0.8]))
        assert 0.5 < sound.size / 22050 < 4 and 0.01 < sound.std() < 0.5


@pytest.mark.parametrize("dynamo", [False, True])
def test_resnet_finds_the_kernels_of_the_frozen_pytorch_one(dynamo, tmp_path):
    import timm

    model, picture = (
        timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval(),
        torch.randn(2, 3, 224, 224),
    )
    path = exported(Lambda(lambda self, x: self.inner(x), inner=model), picture, [0], dynamo, tmp_path / "m.onnx")
    sol.config["freeze"] = True
    sol.cache.clear()
    sol.optimize(model)(picture)
    with counting() as added:
        sol.optimize(path)(picture.numpy())
    assert added["kernel_hits"] >= 0.8 * (added["kernel_hits"] + added["kernels_compiled"]) > 0
