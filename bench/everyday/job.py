"""One job in a process of its own: ``python -m everyday.job NAME plain|sol``. Prints JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import inference, training

JOBS = {
    "sentence-transformers": inference.embeddings,
    "whisper-pipeline": inference.whisper,
    "diffusers": inference.diffusion,
    "yolo-predict": inference.yolo_predict,
    "yolo-train": training.yolo_train,
    "gcn": training.graphs,
    "timm-loop": training.timm_loop,
    "lora": training.lora,
}


def with_sol(model: Any) -> Any:
    import sol

    return sol.optimize(model)


def run(name: str, peer: str) -> dict[str, Any]:
    """The clock starts at the one line, before SOL's import, with the library and its model loaded."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        # Ultralytics would otherwise report its use, download fonts and write to the home folder.
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder)
        work = JOBS[name](Path(folder))
        start = time.perf_counter()
        results = work(with_sol if peer == "sol" else lambda model: model)
        seconds = time.perf_counter() - start
    counters = sys.modules["sol"].stats() if peer == "sol" else {}
    return {"results": np.ravel(results).tolist(), "seconds": seconds, "counters": counters}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], sys.argv[2])))
