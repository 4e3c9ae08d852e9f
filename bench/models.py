"""The benchmarked networks, pretrained, in float32 at batch 1."""

from collections.abc import Callable
from typing import Any

import torch

Workload = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


class HiddenStates(torch.nn.Module):
    """A transformers model with positional inputs and plain outputs, which every peer can take."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def resnet50() -> Workload:
    import timm

    return timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True), (torch.randn(1, 3, 224, 224),)


def bert() -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = HiddenStates(transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"))
    return model, (torch.randint(1000, 30000, (1, 128)), torch.ones(1, 128, dtype=torch.long))


MODELS: dict[str, Callable[[], Workload]] = {"resnet50": resnet50, "bert": bert}


def load(name: str) -> Workload:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs
