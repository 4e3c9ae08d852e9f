"""Replays a stage with library calls as one CUDA graph, once it has run a few times on the same addresses.

PyTorch's allocator hands a loop the same blocks in each round, so nothing has to be copied to fixed places.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from sol._core import log

_RUNS_BEFORE_CAPTURE = 2
_MOST_GRAPHS = 16
_MOST_COUNTED = 256


class _Workspace:
    """What the graphs of one stream share. They run one after another, so their temporaries can overlap."""

    def __init__(self, gpu: torch.device) -> None:
        self.stream = torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
        self.first: Any = None  # The graph that keeps the pool of memory alive.


_workspaces: weakref.WeakValueDictionary[tuple[torch.device, int], _Workspace] = weakref.WeakValueDictionary()


def _is_alone() -> bool:
    """During a capture, another thread's random numbers would fail, and its stream might be the captured one."""
    return all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate())


class StageGraphs:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._graphs: dict[bytes, tuple[Any, _Workspace]] = {}
        self._runs: Counter[bytes] = Counter()
        self._has_failed = False

    def __call__(self, key: bytes, run: Callable[[], object]) -> None:
        """`run` does the stage's work on the current stream, and always the same for one key."""
        if torch._C._cuda_isCurrentStreamCapturing():
            run()
        elif key in self._graphs or (self._is_due(key) and self._capture(key, run)):
            self._graphs[key][0].replay()
        else:
            run()

    def _is_due(self, key: bytes) -> bool:
        if len(self._runs) > _MOST_COUNTED:
            self._runs.clear()
        self._runs[key] += 1
        has_room = len(self._graphs) < _MOST_GRAPHS and not self._has_failed
        return has_room and self._runs[key] > _RUNS_BEFORE_CAPTURE and _is_alone()

    def _capture(self, key: bytes, run: Callable[[], object]) -> bool:
        place = self._gpu, torch._C._cuda_getCurrentRawStream(self._gpu.index)
        workspace = _workspaces.get(place) or _workspaces.setdefault(place, _Workspace(self._gpu))
        graph = torch.cuda.CUDAGraph()
        try:
            # The generator's tensors must not be made in inference mode, since a replay outside it fills them.
            with torch.cuda.stream(workspace.stream), torch.inference_mode(False), torch.no_grad():
                graph.capture_begin(workspace.first and workspace.first.pool(), capture_error_mode="thread_local")
                try:
                    run()
                except BaseException:
                    with contextlib.suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        except RuntimeError as error:
            log.debug(f"a stage runs without a CUDA graph, because its capture has failed: {error}")
            self._has_failed = True
            return False
        workspace.first = workspace.first or graph
        self._graphs[key] = graph, workspace
        return True
