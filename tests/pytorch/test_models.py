import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import sol
from architectures import sweep, tensors_of, with_real_statistics
from harness import PYTORCH, assert_matches, counting, requests

QUICK = ["alexnet", "resnet18", "mobilenet_v2", "resnext50_32x4d", "efficientnet_b0"]
OTHER_FAMILIES = [
    "convnext_tiny",
    "densenet121",
    "efficientnet_v2_s",
    "googlenet",
    "inception_v3",
    "maxvit_t",
    "mnasnet0_5",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "swin_t",
    "swin_v2_t",
    "vgg11_bn",
    "vit_b_32",
    "wide_resnet50_2",
]


def check(model, make, compiles=1, share=1e-4):
    fast = sol.optimize(model.eval())
    with counting() as added:
        for batch in (2, 1, 3):
            args, kwargs = ([], inputs) if isinstance(inputs := make(batch), dict) else (inputs, {})
            assert_matches(tensors_of(fast(*args, **kwargs)), tensors_of(model(*args, **kwargs)), share)
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (3, 0, 0)
    assert requests(added) <= compiles


def images(batch):
    return [torch.randn(batch, 3, 224, 224)]


def padded_tokens(batch):
    mask = torch.ones(batch, 23, dtype=torch.long)
    mask[0, 15:] = 0
    return {"input_ids": torch.randint(3, 1000, (batch, 23)) * mask, "attention_mask": mask}


def with_decoder(make):
    return lambda batch: make(batch) | {"decoder_input_ids": torch.randint(3, 1000, (batch, 7))}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize("name", QUICK + [pytest.param(name, marks=pytest.mark.full) for name in OTHER_FAMILIES])
def test_torchvision(name):
    check(with_real_statistics(torchvision.models.get_model(name), *images(4)), images)


@pytest.mark.full
def test_deeplab():
    model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    check(with_real_statistics(model, *images(4)), images, share=1e-3)


def test_an_lstm_of_any_length():
    model = nn.LSTM(12, 20, num_layers=2, bidirectional=True, batch_first=True)
    lengths = iter([5, 9, 1])
    check(model, lambda batch: [torch.randn(batch, next(lengths), 12)], compiles=2)


def test_a_mixture_of_experts():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Up to PyTorch 2.10, transformers' default reads the weights' addresses, and loops in an operator of its own.
    if PYTORCH <= (2, 10):
        sizes["experts_implementation"] = "batched_mm"
    check(transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=1, **sizes)), padded_tokens)


def test_a_small_bert():
    config = transformers.BertConfig(hidden_size=96, num_hidden_layers=2, num_attention_heads=4, intermediate_size=200)
    check(transformers.BertModel(config), padded_tokens)


@pytest.mark.full
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_resnet50(tuned):
    sol.config["autotuning"], sol.config["autotuning::budget"] = tuned, 10
    check(timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True), images)


@pytest.mark.full
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_bert(tuned):
    sol.config["autotuning"], sol.config["autotuning::budget"] = tuned, 10
    check(transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"), padded_tokens)


PRETRAINED = {
    "google/vit-base-patch16-224": ("ForImageClassification", images),
    "facebook/dinov2-small": ("", images),
    "distilbert/distilbert-base-uncased": ("ForMaskedLM", padded_tokens),
    "FacebookAI/roberta-base": ("ForMaskedLM", padded_tokens),
    "openai-community/gpt2": ("ForCausalLM", padded_tokens),
    "google-t5/t5-small": ("ForSeq2SeqLM", with_decoder(padded_tokens)),
    "openai/whisper-tiny": ("ForSpeechSeq2Seq", with_decoder(lambda n: {"input_features": torch.randn(n, 80, 3000)})),
    "facebook/wav2vec2-base-960h": ("ForCTC", lambda batch: [torch.randn(batch, 16000)]),
}


@pytest.mark.full
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name):
    head, make = PRETRAINED[name]
    check(getattr(transformers, f"AutoModel{head}").from_pretrained(name), make, share=1e-3)


@pytest.mark.full
def test_detr(lenient):
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    fast = sol.optimize(model)
    with counting() as added:
        for x in (torch.randn(1, 3, 256, 320), torch.randn(2, 3, 256, 320)):
            assert_matches(tensors_of(fast(x)), tensors_of(model(x)), 1e-3)
    assert added["compiled_calls"] == 2


@pytest.mark.full
def test_faster_rcnn(lenient):
    model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=5, min_size=160, max_size=200, rpn_post_nms_top_n_test=20
    )
    with_real_statistics(model.backbone, *images(4))
    fast = sol.optimize(model.eval())
    fast([torch.rand(3, 160, 200)])  # It works out its scales in the first call, which PyTorch therefore answers.
    with counting() as added:
        for _ in range(3):
            x = [torch.rand(3, 160, 200)]
            expected = model(x)
            assert len(expected[0]["boxes"]) > 0
            assert_matches(fast(x), expected, 1e-3)
    assert added["compiled_calls"] == 3
    assert "torchvision::nms" in {fallback.operator for fallback in sol.explain(fast).fallbacks}


@pytest.mark.full
def test_a_seeded_draw_of_architectures(lenient):
    outcomes = dict(sweep(seed=0, count=40))
    assert [found for found in outcomes.values() if found.startswith("WRONG")] == []
    assert sum(found == "compiled" for found in outcomes.values()) >= 36, outcomes
