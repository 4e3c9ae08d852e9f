"""The trial's models, with seeded weights. They have no dropout, so that every peer must give the same gradients."""

from typing import Any

import torch

# The batch, and the side of an image or the number of tokens. The last two models keep the host busier than the GPU.
SIZES = {
    "resnet50": (64, 224),
    "bert": (32, 128),
    "gpt2": (8, 512),
    "llama": (8, 512),
    "resnet18": (32, 32),
    "minigpt": (8, 64),
}
LARGE = ("resnet50", "bert", "gpt2", "llama")
_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False},
    "llama": {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "use_cache": False,
    },
}
_CONFIGS["minigpt"] = _CONFIGS["gpt2"] | {"vocab_size": 512, "n_embd": 128, "n_layer": 4, "n_head": 4}
_SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": _SMALL | {"intermediate_size": 32},
    "gpt2": _SMALL | {"bos_token_id": 0, "eos_token_id": 0},
    "llama": _SMALL | {"intermediate_size": 32, "num_key_value_heads": 1},
    "minigpt": _SMALL,
}


class Network(torch.nn.Module):
    """Gives its logits, or with labels its loss."""

    def __init__(self, model: torch.nn.Module, takes_tokens: bool) -> None:
        super().__init__()
        self.model, self.takes_tokens = model, takes_tokens

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        if self.takes_tokens:
            return self.model(input_ids=inputs, labels=labels)[0]
        logits = self.model(inputs)
        return logits if labels is None else torch.nn.functional.cross_entropy(logits, labels)


def _resnet(kind: str, small: bool, batch: int, side: int) -> tuple[Network, torch.Tensor, torch.Tensor]:
    import timm

    model = timm.create_model(kind, **{"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 4)} if small else {})
    # With the initial statistics activations would fade, and at full strength random branches magnify every rounding.
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            torch.nn.init.constant_(module.weight, 0.2 if name.endswith("bn3") else 1)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, side, side))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1
    return Network(model, takes_tokens=False), torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))


def _transformer(name: str, small: bool, batch: int, length: int) -> tuple[Network, torch.Tensor, torch.Tensor]:
    import transformers

    transformers.logging.set_verbosity_error()
    family = "gpt2" if name == "minigpt" else name
    config = transformers.AutoConfig.for_model(family, **_CONFIGS[name] | (_SMALL_CONFIGS[name] if small else {}))
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    tokens = torch.randint(1, config.vocab_size, (batch, length))
    return Network(kind.from_config(config), takes_tokens=True), tokens, tokens.clone()


def build(name: str, small: bool, batch: int | None = None) -> tuple[Network, torch.Tensor, torch.Tensor]:
    """The model on the CPU, its inputs and their labels."""
    torch.manual_seed(0)
    is_resnet = name.startswith("resnet")
    usual_batch, extent = ((4, 32) if is_resnet else (2, 8)) if small else SIZES[name]
    if is_resnet:
        return _resnet(name, small, batch or usual_batch, extent)
    return _transformer(name, small, batch or usual_batch, extent)


def relative_error(ours: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    """The norm of the differences over that of the exact values."""
    differences = sum(float((a.double() - b).square().sum()) for a, b in zip(ours, exact, strict=True))
    return float((differences / sum(float(b.double().square().sum()) for b in exact)) ** 0.5)
