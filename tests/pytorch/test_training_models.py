"""Real architectures give PyTorch's gradients, and learn as they do in PyTorch."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers

import sol
from harness import ROOT, counting

pytestmark = [pytest.mark.usefixtures("gradients"), pytest.mark.drop_in]


def images(batch, side):
    return {"x": torch.randn(batch, 3, side, side)}


def text(batch, labels):
    tokens = torch.randint(1, 90, (batch, 24))
    mask = (torch.arange(24) < torch.linspace(9, 24, batch)[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2 if labels == "class" else tokens}


def small(kind, name, **sizes):
    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, vocab_size=99, **sizes))


def pretrained(kind, name):
    return getattr(transformers, kind).from_pretrained(name)


CLASSIFIER, WRITER = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
MODELS = {
    "resnet18": (torchvision.models.resnet18, lambda batch: images(batch, 64)),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, lambda batch: images(batch, 96)),
    "efficientnet_b0": (torchvision.models.efficientnet_b0, lambda batch: images(batch, 96)),
    "convnext_tiny": (torchvision.models.convnext_tiny, lambda batch: images(batch, 64)),
    "swin_t": (torchvision.models.swin_t, lambda batch: images(batch, 64)),
    "small distilbert": (
        lambda: small(CLASSIFIER, "distilbert", dim=48, hidden_dim=80, n_layers=2, n_heads=3),
        lambda batch: text(batch, "class"),
    ),
    "small gpt2": (lambda: small(WRITER, "gpt2", n_embd=48, n_layer=2, n_head=3), lambda batch: text(batch, "tokens")),
    "small llama": (
        lambda: small(
            WRITER,
            "llama",
            hidden_size=64,
            intermediate_size=80,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        ),
        lambda batch: text(batch, "tokens"),
    ),
    "small t5": (
        lambda: small(
            "AutoModelForSeq2SeqLM", "t5", d_model=32, d_ff=48, d_kv=8, num_layers=2, decoder_start_token_id=0
        ),
        lambda batch: text(batch, "tokens"),
    ),
    "vit": (
        lambda: pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        lambda batch: {"pixel_values": images(batch, 224)["x"], "labels": torch.arange(batch)},
    ),
    "distilbert": (
        lambda: pretrained(CLASSIFIER, "distilbert/distilbert-base-uncased"),
        lambda batch: text(batch, "class"),
    ),
    "gpt2": (lambda: pretrained(WRITER, "openai-community/gpt2"), lambda batch: text(batch, "tokens")),
}
TIERS = {"resnet18": [pytest.mark.slow], "small distilbert": [], "small gpt2": []}
CASES = [pytest.param(name, marks=TIERS.get(name, [pytest.mark.full])) for name in MODELS]


def gradients_for(model, inputs, own_loss=True):
    torch.manual_seed(1)
    result = model(**inputs)
    if torch.is_tensor(result):
        loss = F.cross_entropy(result, torch.arange(len(result)))
    else:
        loss = result.loss if own_loss else F.cross_entropy(result.logits.flatten(0, -2), inputs["labels"].flatten())
    return torch.autograd.grad(loss, list(model.parameters())), [buffer.clone() for buffer in model.buffers()]


def distance(gradients, exact):
    return float(torch.stack([(a - b).norm() for a, b in zip(gradients, exact, strict=True)]).norm())


@pytest.mark.parametrize("name", CASES)
def test_gradients_in_float64_are_pytorchs(name):
    """In float32, rounding moves some of a deep network's ReLUs across their kinks, in PyTorch too."""
    make, inputs_for = MODELS[name]
    sol.config["framework_rng"] = True
    model = make().double().train()
    fast = sol.optimize(copy.deepcopy(model))
    for batch in (3, 2):
        inputs = {
            key: value.double() if value.is_floating_point() else value for key, value in inputs_for(batch).items()
        }
        # Transformers computes its losses, and the norms of Llama and T5, in float32 whatever the model's dtype.
        ours, theirs = (gradients_for(version, inputs, own_loss=False) for version in (fast, model))
        largest = max(float(gradient.abs().max()) for gradient in theirs[0])
        share = 1e-5 if name in ("small llama", "small t5") else 1e-9
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=share * largest)
        torch.testing.assert_close(ours[1], theirs[1], rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_in_float32_are_as_near_to_the_truth_as_pytorchs(name):
    """Without dropout, so that the network is one plan."""
    make, inputs_for = MODELS[name]
    model, inputs = make().eval(), inputs_for(4)
    for layer in model.modules():
        layer.training = isinstance(layer, torch.nn.BatchNorm2d)
    wide = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
    exact = gradients_for(copy.deepcopy(model).double(), wide)[0]
    with counting() as added:
        ours = gradients_for(sol.optimize(model), inputs)[0]
    size = distance([0] * len(exact), exact)
    assert distance(ours, exact) < max(4 * distance(gradients_for(model, inputs)[0], exact), 1e-4 * size)
    assert (added["compiled_calls"], added["fallback_ops"]) == (1, 0)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_classifier_of_digits_follows_pytorchs_losses_and_reaches_its_accuracy(examples):
    example = examples("train_digits")

    def history(optimize):
        torch.manual_seed(0)
        return torch.tensor(example.train(optimize(example.classifier()))).T

    theirs, with_own_draws = history(lambda model: model), history(sol.optimize)
    sol.config["framework_rng"] = True
    ours = history(sol.optimize)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0.02, atol=0)
    assert min(ours[1, -1], with_own_draws[1, -1]) > theirs[1, -1] - 0.02 > 0.9


@pytest.mark.full
def test_a_fine_tune_follows_pytorchs_losses_and_reaches_its_accuracy(examples):
    example = examples("fine_tune")
    theirs, with_own_draws = (
        example.fine_tune(example.pretrained()),
        example.fine_tune(sol.optimize(example.pretrained())),
    )
    sol.config["framework_rng"] = True
    ours = example.fine_tune(sol.optimize(example.pretrained()))
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=2e-3)
    assert min(ours[1], with_own_draws[1]) > theirs[1] - 0.02 > 0.9
