"""Scripts for the tests that need processes of their own. Each prints JSON."""

import copy
import gc
import json
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sol


def network(dropout=0.0, width=600):
    convolution = [nn.Conv2d(2, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()]
    layers = [
        nn.Linear(96, width),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 5),
    ]
    return nn.Sequential(*convolution, *layers)


def batch_of(size):
    return torch.randn(size, 2, 6, 6), torch.randint(5, (size,))


def train_in_parallel(model):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for size in (8, 8, 8, 8, 3):
        for synchronized in (False, True):
            images, labels = batch_of(size)
            with torch.enable_grad() if synchronized else model.no_sync():
                F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model.state_dict(), model.eval()(batch_of(4)[0])


def ranks(folder):
    dist.init_process_group("gloo")
    model, options = network(), {"bucket_cap_mb": 0.1}
    theirs = train_in_parallel(DistributedDataParallel(copy.deepcopy(model), **options))
    inside = DistributedDataParallel(sol.optimize(copy.deepcopy(model)), **options)
    outside = sol.optimize(DistributedDataParallel(model, **options))
    for fast in (inside, outside):
        torch.testing.assert_close(train_in_parallel(fast), theirs, rtol=1e-4, atol=1e-5)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(sol.stats()))
    dist.destroy_process_group()


class WithLoss(nn.Module):
    def __init__(self, dropout, smoothing):
        super().__init__()
        self.network, self.loss = network(dropout, 32), nn.CrossEntropyLoss(label_smoothing=smoothing)

    def forward(self, images, labels):
        logits = self.network(images)
        return self.loss(logits, labels), logits


def sweep(dropout, smoothing):
    fast = sol.optimize(WithLoss(float(dropout), float(smoothing)))
    for _ in range(3):
        fast(*batch_of(8))[0].backward()
    print(json.dumps(sol.stats()))


def resident_bytes(field="VmRSS"):
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def long_run():
    fast, epochs = sol.optimize(network(0.1, 64)), []
    optimizer = torch.optim.Adam(fast.parameters())
    for _ in range(20):
        fast.train()
        for size in [16] * 99 + [5]:
            images, labels = batch_of(size)
            optimizer.zero_grad()
            F.cross_entropy(fast(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            for size in (32, 32, 1):
                fast.eval()(batch_of(size)[0])
        gc.collect()  # Python's lists of free objects count as allocated.
        epochs.append(sol.stats() | {"bytes": resident_bytes(), "blocks": sys.getallocatedblocks()})
    print(json.dumps({"epochs": epochs}))


if __name__ == "__main__":
    sol.config["strict"], sol.config["autotuning"] = True, False
    torch.manual_seed(os.getpid())
    globals()[sys.argv[1]](*sys.argv[2:])
