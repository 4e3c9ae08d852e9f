"""Picks a DataLoader's number of workers, by timing copies of it before its first epoch."""

import contextlib
import functools
import itertools
import multiprocessing
import random
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from sol import _native
from sol._core import log

_MOST_BATCHES = 64
_SECONDS_EACH = 0.5
# More workers must save this share of the time, and this long for each batch.
_GAIN = 0.15
_LEAST_SAVING = 1e-3

_plain_iter = DataLoader.__iter__
_seen: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def _draws_undone() -> Iterator[None]:
    """Restores the random generators, so that timing a data set does not change what the sampler draws."""
    numpy = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])


def _epoch_seconds(loader: Any, workers: int) -> float:
    """Estimates the time per batch, with the workers' startup spread over an epoch. The sampler is not touched."""
    size, samples = loader.batch_size or 1, len(loader.dataset)
    batches = max(samples // size, 1)
    probe = DataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=[index % samples for index in range(size * max(_MOST_BATCHES, 4 * workers))],
        num_workers=workers,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout if workers else 0,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
    )
    begin, lot = time.perf_counter(), max(workers, 1)
    items = _plain_iter(probe)
    for _ in itertools.islice(items, lot):
        pass
    start, done = time.perf_counter(), 0
    for done, _ in enumerate(items, 1):
        if done % lot == 0 and time.perf_counter() - start > _SECONDS_EACH:
            break
    return (time.perf_counter() - start) / done + (start - begin) / batches


def _obstacle(loader: Any) -> str | None:
    if isinstance(loader.dataset, IterableDataset):
        return "each worker would repeat an iterable data set"
    if loader.batch_size is None and loader.batch_sampler is not None:
        return "it has a batch sampler of its own"
    if not getattr(loader, "in_order", True):
        return "workers would change its order"
    if multiprocessing.current_process().daemon:
        return "this process cannot have children"
    return None


def _tune(loader: Any) -> None:
    if reason := _obstacle(loader):
        log.info(f"a DataLoader keeps its {loader.num_workers} workers: {reason}")
        return
    # One that has workers may depend on them, for its `worker_init_fn` or its timeout.
    best = min(loader.num_workers, 1)
    most = max(_native.usable_cores(), loader.num_workers)
    with _draws_undone():
        seconds = _epoch_seconds(loader, best)
        for workers in sorted({min(2**power, most) for power in range(1, most.bit_length() + 1)} - {best}):
            trial = _epoch_seconds(loader, workers)
            if trial > min(seconds * (1 - _GAIN), seconds - _LEAST_SAVING):
                break
            best, seconds = workers, trial
    log.info(f"a DataLoader gets {best} workers in place of {loader.num_workers}: {seconds * 1e3:.1f} ms a batch")
    loader.num_workers = best
    if best and loader.prefetch_factor is None:
        loader.prefetch_factor = 2  # PyTorch's default.


@functools.wraps(_plain_iter)
def _tuning_iter(loader: Any) -> Any:
    if loader not in _seen:
        _seen.add(loader)
        try:
            _tune(loader)
        except Exception as error:  # If the data set is at fault, its own epoch will show that.
            log.warn(f"a DataLoader keeps its {loader.num_workers} workers: timing it raised {error!r:.200}")
    return _plain_iter(loader)


def switch(on: bool) -> None:
    DataLoader.__iter__ = _tuning_iter if on else _plain_iter  # type: ignore[method-assign,assignment,unused-ignore]
