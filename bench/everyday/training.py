"""Jobs that train a model, on seeded data. Each returns its first loss, since rounding changes the others."""

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from .inference import Work, sentences


def _train(model: Any, batches: Iterable[Any], loss_of: Callable[[Any], torch.Tensor]) -> float:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return losses[0]


def _draw_boxes(folder: Path, count: int) -> None:
    """Writes pictures of coloured rectangles, with their labels."""
    from PIL import Image, ImageDraw

    draw = random.Random(count)
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        picture, labels = Image.new("RGB", (256, 256), "grey"), ""
        for _ in range(draw.randint(1, 5)):
            kind, x, y, side = draw.randrange(3), draw.uniform(0.2, 0.8), draw.uniform(0.2, 0.8), draw.uniform(0.1, 0.4)
            corners = [256 * (centre + sign * side / 2) for sign in (-1, 1) for centre in (x, y)]
            ImageDraw.Draw(picture).rectangle(corners, ("red", "green", "blue")[kind])
            labels += f"{kind} {x} {y} {side} {side}\n"
        picture.save(folder / f"images/{number}.jpg")
        (folder / f"labels/{number}.txt").write_text(labels)


def write_boxes(folder: Path, count: int) -> None:
    """Writes a data set for Ultralytics, and its data.yaml."""
    _draw_boxes(folder / "train", count)
    _draw_boxes(folder / "val", 16)
    data = {"path": str(folder), "train": "train/images", "val": "val/images", "names": ["red", "green", "blue"]}
    (folder / "data.yaml").write_text(json.dumps(data))


def yolo_train(folder: Path) -> Work:
    """Ultralytics' own trainer, with its validation after each epoch."""
    from ultralytics import YOLO

    write_boxes(folder, 160)
    model, losses = YOLO("yolo11n.yaml"), []
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))

    def work(optimize: Callable[[Any], Any]) -> Any:
        how = {"epochs": 3, "imgsz": 256, "batch": 8, "device": "cpu", "plots": False, "verbose": False}
        optimize(model).train(data=folder / "data.yaml", project=folder / "runs", **how)
        return losses[0]

    return work


def graphs(_folder: Path) -> Work:
    """A GCN that classifies graphs, on PyTorch Geometric's mini-batches."""
    vars(torch.jit).setdefault("script", lambda function: function)  # Its import needs what PyTorch 2.16 lacks.
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.convolutions = torch.nn.ModuleList(GCNConv(width, 128) for width in (32, 128, 128))
            self.head = torch.nn.Linear(128, 4)

        def forward(self, batch: Any) -> Any:
            x = batch.x
            for convolution in self.convolutions:
                x = convolution(x, batch.edge_index).relu()
            return self.head(global_mean_pool(x, batch.batch))

    def graph(nodes: int) -> Any:
        return Data(torch.randn(nodes, 32), torch.randint(nodes, (2, 4 * nodes)), y=torch.randint(4, (1,)))

    loader = DataLoader([graph(nodes) for nodes in torch.randint(20, 80, (2000,)).tolist()], 64, shuffle=True)
    model = Classifier()

    def work(optimize: Callable[[Any], Any]) -> Any:
        fast, batches = optimize(model), (batch for _ in range(12) for batch in loader)
        return _train(fast, batches, lambda batch: torch.nn.functional.cross_entropy(fast(batch), batch.y))

    return work


def timm_loop(_folder: Path) -> Work:
    import timm

    model = timm.create_model("efficientnet_b0", num_classes=10)
    data = torch.utils.data.TensorDataset(torch.randn(200, 3, 128, 128), torch.randint(10, (200,)))

    def work(optimize: Callable[[Any], Any]) -> Any:
        fast, batches = optimize(model), (batch for _ in range(3) for batch in torch.utils.data.DataLoader(data, 16))
        return _train(fast, batches, lambda batch: torch.nn.functional.cross_entropy(fast(batch[0]), batch[1]))

    return work


def lora(_folder: Path) -> Work:
    """PEFT's adapters on SmolLM2-135M, with each batch padded to its longest sentence."""
    import peft
    import transformers

    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", sentences(160, 60)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))

    def work(optimize: Callable[[Any], Any]) -> Any:
        fast = optimize(model.train())
        batches = (tokenizer(texts[start : start + 4], padding=True, return_tensors="pt") for start in range(0, 160, 4))
        return _train(fast, batches, lambda batch: fast(**batch, labels=batch.input_ids).loss)

    return work
