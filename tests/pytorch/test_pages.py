"""The pool that holds a training step's large tensors."""

import mmap
import random

import pytest
import torch

from harness import resident_bytes
from sol.pytorch.base import pages
from sol.pytorch.base.pages import Pool
from sol.pytorch.base.tensors import DTYPES

INT32 = list(DTYPES).index(torch.int32)


@pytest.mark.parametrize("flags", [pages._MOVE_ONLY_PAGES, 1 << 20], ids=["moving pages", "refused by the kernel"])
def test_tensors_keep_their_contents_while_others_come_and_go(flags, monkeypatch):
    monkeypatch.setattr(pages, "_MOVE_ONLY_PAGES", flags)
    pool, rng, live = Pool(), random.Random(0), {}
    for number in range(300):
        rows = rng.choice([1, 300, 1500, 4000])
        live[number] = pool([rows, 777], [1, rows], INT32).fill_(number)
        if len(live) > 8:
            assert live.pop(gone := rng.choice(list(live))).eq(gone).all()
        if number % 50 == 0:
            pool.release()
    assert all(tensor.eq(number).all() for number, tensor in live.items())


def test_a_view_keeps_its_memory_and_neighbouring_gaps_are_joined(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_FREE", raising=False)  # As in conda's Python.
    pool = Pool()
    parts = [pool([2**20], [1], INT32) for _ in range(3)]
    first, view = parts[0].data_ptr(), parts[1][5:]
    del parts
    assert pool([3 * 2**20], [1], INT32).data_ptr() > view.data_ptr()
    del view
    assert pool([3 * 2**20], [1], INT32).data_ptr() == first


def test_holes_add_nothing_to_the_resident_size():
    pool, before = Pool(), resident_bytes()
    parts = [pool([2**22], [1], INT32).fill_(number) for number in range(8)]
    del parts[::2]
    whole = pool([2**24], [1], INT32).fill_(9)
    assert resident_bytes() - before < 1.2 * 2**27
    assert [part.unique().tolist() for part in (*parts, whole)] == [[1], [3], [5], [7], [9]]
