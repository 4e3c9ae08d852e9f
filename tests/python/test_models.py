import pytest
import timm
import torch
import torchvision
import transformers

import sol
from support import assert_matches, counting, requests


def check(model, make):
    fast = sol.optimize(model.eval())
    with counting() as added:
        for batch in (2, 1, 3):
            inputs = make(batch)
            assert_matches(fast(*inputs), model(*inputs))
    assert (added["compiled_calls"], added["eager_calls"], requests(added)) == (3, 0, 1)


def images(batch):
    return [torch.randn(batch, 3, 224, 224)]


def padded_tokens(batch):
    mask = torch.ones(batch, 23, dtype=torch.long)
    mask[0, 15:] = 0
    return torch.randint(1, 1000, (batch, 23)) * mask, mask


@pytest.mark.parametrize("name", ["alexnet", "resnet18", "mobilenet_v2", "resnext50_32x4d", "efficientnet_b0"])
def test_torchvision(name):
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(*images(2))  # Real statistics: with the initial ones, activations fade to nothing.
    check(model, images)


def test_a_small_bert():
    config = transformers.BertConfig(hidden_size=96, num_hidden_layers=2, num_attention_heads=4, intermediate_size=200)
    check(transformers.BertModel(config), padded_tokens)


@pytest.mark.full
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_resnet50(tuned):
    sol.config["autotuning"] = tuned
    check(timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True), images)


@pytest.mark.full
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_bert(tuned):
    sol.config["autotuning"] = tuned
    check(transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"), padded_tokens)
