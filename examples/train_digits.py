"""Trains a small image classifier on scikit-learn's digits: ``./dev run python examples/train_digits.py``."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sol

Dataset = tuple[torch.Tensor, torch.Tensor]


def digits() -> tuple[Dataset, Dataset]:
    """Images and labels, to train on and to test with."""
    pixels, numbers = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(numbers)
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def classifier(dropout: float = 0.2) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(dropout), nn.Linear(512, 10)),
    )


def train(model: nn.Module, epochs: int = 8) -> list[tuple[float, float]]:
    """Returns each epoch's mean loss and test accuracy."""
    training, test = digits()
    loader = DataLoader(TensorDataset(*training), batch_size=64, shuffle=True)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
    for epoch in range(epochs):
        model.train()
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            total += loss.item()
        model.eval()
        with torch.no_grad():
            history.append((total / len(loader), (model(test[0]).argmax(1) == test[1]).float().mean().item()))
        print(f"epoch {epoch + 1}: loss {history[-1][0]:.4f}, accuracy {history[-1][1]:.1%}")
    return history


if __name__ == "__main__":
    torch.manual_seed(0)
    train(sol.optimize(classifier()))
    print(sol.stats())
