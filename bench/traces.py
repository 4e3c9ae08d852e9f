"""``traces.py COPIES`` prints the request for that many ResNet-50s in one network, as JSON."""

import json
import sys

import torch
import torchvision

import sol
from sol import _native


class Ensemble(torch.nn.Module):
    """Each member sees an image of another size, so no two share their convolutions' kernels."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(torchvision.models.resnet50() for _ in range(copies))

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        return [member(torch.nn.functional.pad(image, [16 * i] * 4)) for i, member in enumerate(self.members)]


def _print_and_leave(model: str, dimensions: list[int], _frozen: list[int]) -> None:
    print(json.dumps({"model": model, "dimensions": dimensions, "threads": torch.get_num_threads()}))
    sys.exit(0)


if __name__ == "__main__":
    setattr(_native, "NetworkRequest", _print_and_leave)  # noqa: B010
    sol.config["autotuning"] = False
    with torch.no_grad():
        sol.optimize(Ensemble(int(sys.argv[1])).eval())(torch.randn(1, 3, 224, 224))
