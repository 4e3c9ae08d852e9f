"""Pretrained models, and real inputs for them: scikit-image's photographs, and the text of Python's own reference."""

import functools
import pydoc_data.topics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from models import TOKENS, HiddenStates

Batch = tuple[torch.Tensor, ...]

_PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry", "retina"]
_PHOTOGRAPHS += ["camera", "coins", "clock", "brick", "grass"]
_SIDE = 224


class Subject(NamedTuple):
    model: torch.nn.Module
    samples: Callable[[int, int], Batch]  # So many, from a seed.
    reads_text: bool


def one_by_one(batch: Batch) -> list[Batch]:
    return [tuple(x[i : i + 1] for x in batch) for i in range(len(batch[0]))]


def _pictures(mean: list[float], deviation: list[float], count: int, seed: int) -> Batch:
    import skimage.data
    from torchvision.transforms import v2

    torch.manual_seed(seed)
    steps = [v2.ToImage(), v2.RGB(), v2.RandomResizedCrop(_SIDE, (0.2, 1)), v2.RandomHorizontalFlip()]
    prepare = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, deviation)])
    photographs = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS[:count]]
    return (torch.stack([prepare(photographs[i % len(photographs)]) for i in range(count)]),)


def _passages(name: str, count: int, seed: int) -> Batch:
    import transformers

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    starts = torch.randint(len(text) - 2000, (count,), generator=torch.Generator().manual_seed(seed))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        [text[start : start + 2000] for start in starts], truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    return tokens.input_ids, tokens.attention_mask


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixels).logits


def _from_timm(name: str) -> Subject:
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    return Subject(
        model, functools.partial(_pictures, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), False
    )


def _from_transformers(kind: str, name: str) -> Subject:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    if kind.endswith("ImageClassification"):
        return Subject(_Logits(model).eval(), functools.partial(_pictures, [0.5] * 3, [0.5] * 3), False)
    return Subject(HiddenStates(model).eval(), functools.partial(_passages, name), True)


SUBJECTS: dict[str, Callable[[], Subject]] = {
    # The kernels and the rounding were tuned on these,
    "resnet50": lambda: _from_timm("timm/resnet50.a1_in1k"),
    "mobilenet-v2": lambda: _from_timm("timm/mobilenetv2_100.ra_in1k"),
    "vit-b16": lambda: _from_transformers("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "bert": lambda: _from_transformers("AutoModel", "google-bert/bert-base-uncased"),
    "minilm": lambda: _from_transformers("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    # and not on these.
    "densenet121": lambda: _from_timm("timm/densenet121.ra_in1k"),
    "efficientnet-b0": lambda: _from_timm("timm/efficientnet_b0.ra_in1k"),
    "t5-encoder": lambda: _from_transformers("T5EncoderModel", "google-t5/t5-small"),
}
