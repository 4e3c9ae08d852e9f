"""Data-parallel training: ``./dev run torchrun --standalone --nproc-per-node 4 examples/train_distributed.py``.

All ranks ask for the same network, and it is compiled once.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from train_digits import classifier, digits

import sol


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = DistributedDataParallel(sol.optimize(classifier()))  # The other way round works too.
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    images, labels = (part[: len(part) // ranks * ranks][rank::ranks] for part in digits()[0])
    for epoch in range(5):
        for batch in torch.split(torch.randperm(len(images)), 16):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.4f}")
    print(f"rank {rank}: {sol.stats()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
