"""A session's profile, in the trace format that ONNX Runtime writes. sol.explain has each kernel's time."""

import json
import os
import threading
import time
from typing import Any


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start // 10**6 % 1000:03}.json"
        self._events: list[dict[str, Any]] = []

    def add(self, name: str, start: int) -> None:
        """Records an event that ends now. `start` is from time.time_ns()."""
        times = {"ts": (start - self.start) // 1000, "dur": (time.time_ns() - start) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": name, "ph": "X", **times, **place, "args": {}})

    def write(self) -> str:
        with open(self._path, "w", encoding="utf-8") as file:
            json.dump(self._events, file)
        return self._path
