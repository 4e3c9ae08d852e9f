"""What the trial runs on: a real GPU, or in a rehearsal the CPU or the test driver's card."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
ROW = "ROW "  # Starts each line of a job's output that is a row of its part's table.
_VARIABLE = "GPU_TRIAL_TARGET"


@dataclass(frozen=True)
class Target:
    kind: str  # "cuda", "cpu", or "emulated" for PyTorch's CUDA tensors on the test driver.
    small: bool  # Models and matrices of a toy's size, and a sample of the cases.
    state: str  # The folder for what the jobs and the runs of one build share.

    @classmethod
    def of_this_job(cls) -> "Target":
        return cls(**json.loads(os.environ[_VARIABLE]))

    @property
    def device(self) -> str:
        return "cpu" if self.kind == "cpu" else "cuda"

    @property
    def plugin(self) -> list[str]:
        """The words that name it to sol-conformance."""
        return {"cpu": ["cpu"], "cuda": ["nvidia"], "emulated": ["nvidia", "--options", "emulated"]}[self.kind]

    def environment(self, with_pytorch: bool) -> dict[str, str]:
        env = {_VARIABLE: json.dumps(asdict(self))}
        if self.kind == "emulated" and with_pytorch:
            driver = Path(os.environ["SOL_CUDA_LIBRARY"])
            tests = f"{os.environ['PYTHONPATH']}:{ROOT / 'tests/support'}"
            env |= {"LD_PRELOAD": str(driver), "LD_LIBRARY_PATH": str(driver.parent), "PYTHONPATH": tests}
        return env

    def enter(self, options: str = "") -> None:
        """In a job's process, before it makes a tensor. `options` are for SOL's compiler for the GPU."""
        import torch

        import sol

        if self.kind == "emulated":
            __import__("fake_cuda")
            torch.backends.cudnn.allow_tf32 = False  # SOL would heed it, but eager PyTorch has no cuDNN there.
            options += " emulated"
        if options:
            sol.device.set("nvidia", options=options)
        if self.small:
            sol.config["autotuning::budget"] = 0.5

    def synchronize(self) -> None:
        import torch

        if self.device == "cuda":
            torch.cuda.synchronize()


def report(row: dict[str, Any]) -> None:
    print(ROW + json.dumps(row), flush=True)
