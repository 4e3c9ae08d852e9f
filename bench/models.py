"""The benchmarked networks, in float32. Weights are pretrained where a name is given, and else seeded."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Workload = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]

TOKENS = 128


class HiddenStates(torch.nn.Module):
    """A transformers model with positional inputs and plain outputs, which every peer can take."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class NextToken(torch.nn.Module):
    """One step of decoding, with the keys and values of the tokens before as plain inputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, *past: torch.Tensor) -> Any:
        import transformers

        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        return self.model(input_ids=input_ids, cache=cache).logits


def _pictures(batch: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 3, 224, 224),)


def from_torchvision(name: str, batch: int) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name)
    # With the initial statistics, activations fade from layer to layer, and comparing results would show nothing.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".f.c.1.weight"):  # At full strength, RegNet's random branches magnify every rounding.
                parameter.fill_(0.2)
        model.train()(*_pictures(4))
        for name, parameter in model.named_parameters():
            if name.startswith("heads.") or name.endswith("layer_scale"):  # These start at or near zero.
                parameter.normal_(std=0.05)
    return model, _pictures(batch)


def from_timm(name: str, batch: int) -> Workload:
    import timm

    return timm.create_model(f"hf-hub:{name}", pretrained=True), _pictures(batch)


def from_transformers(name: str, batch: int) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return HiddenStates(model), (
        torch.randint(1000, 30000, (batch, TOKENS)),
        torch.ones(batch, TOKENS, dtype=torch.long),
    )


def decoding(name: str, batch: int) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.randint(1000, 30000, (batch, TOKENS))
    with torch.no_grad():
        layers = model(tokens[:, :-1]).past_key_values.layers
    past = [tensor.contiguous() for layer in layers for tensor in (layer.keys, layer.values)]
    return NextToken(model), (tokens[:, -1:].clone(memory_format=torch.contiguous_format), *past)


Loader = Callable[[int], Workload]

# The kernels were profiled on these,
MODELS: dict[str, Loader] = {
    "alexnet": functools.partial(from_torchvision, "alexnet"),
    "resnet50": functools.partial(from_timm, "timm/resnet50.a1_in1k"),
    "mobilenet-v2": functools.partial(from_torchvision, "mobilenet_v2"),
    "efficientnet-b0": functools.partial(from_torchvision, "efficientnet_b0"),
    "convnext-t": functools.partial(from_torchvision, "convnext_tiny"),
    "vit-b16": functools.partial(from_torchvision, "vit_b_16"),
    "bert": functools.partial(from_transformers, "google-bert/bert-base-uncased"),
    "gpt2-prompt": functools.partial(from_transformers, "openai-community/gpt2"),
    "gpt2-token": functools.partial(decoding, "openai-community/gpt2"),
}
# and not on these, which show whether the gains carry over. One that gets profiled must give way to a new one.
HELD_OUT: dict[str, Loader] = {
    "densenet121": functools.partial(from_torchvision, "densenet121"),
    "regnet-y": functools.partial(from_torchvision, "regnet_y_1_6gf"),
    "mobilenet-v3": functools.partial(from_torchvision, "mobilenet_v3_large"),
    "maxvit-t": functools.partial(from_torchvision, "maxvit_t"),
    "minilm": functools.partial(from_transformers, "sentence-transformers/all-MiniLM-L6-v2"),
    "smollm2-prompt": functools.partial(from_transformers, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def load(name: str, batch: int = 1) -> Workload:
    torch.manual_seed(0)
    model, inputs = (MODELS | HELD_OUT)[name](batch)
    return model.eval(), inputs
