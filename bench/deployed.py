"""A C program with a deployed library, beside `freeze` in Python: ``deployed.py NAME BATCH``. Prints JSON."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import peers
import sol
from models import from_timm, from_transformers
from rounds import in_turns

TIMED_SECONDS = 10
TOLERANCE = 1e-3  # Of the largest output.
LATENCY = "deployed time / freeze's"
MOST_LATENCY = 1.05
JOBS = {
    "deployed-resnet18": functools.partial(from_timm, "timm/resnet18.a1_in1k"),
    "deployed-distilbert": functools.partial(from_transformers, "distilbert/distilbert-base-uncased"),
}


def compare(job: str, batch: int, folder: Path) -> dict[str, Any]:
    """The C program's time takes in a line to it and one back."""
    model, inputs = JOBS[job](batch)
    frozen = peers.with_sol((model.eval(), inputs), freeze=True)
    expected = frozen()
    loaded = sol.load(sol.deploy(model, inputs, name="first", path=folder))
    if (
        not (error := float((torch.from_numpy(loaded(*inputs)) - expected).abs().max() / expected.abs().max()))
        <= TOLERANCE
    ):
        sys.exit(f"the library differs by {error:.3g} of the largest output")
    files = [folder / f"{number}.in" for number in range(len(inputs))]
    for x, file in zip(inputs, files, strict=True):
        x.numpy().tofile(file)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", source, "-I.", "-L.", "-lfirst", "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True)
    words = [folder / "a.out", folder / "first.safetensors", *files]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as program:

        def in_c() -> None:
            if not (program.stdin and program.stdout and program.stdin.write(b"\n") and program.stdout.read(1)):
                sys.exit("the C program has failed")

        rounds = in_turns({"freeze": frozen, "deployed": in_c}, TIMED_SECONDS)
        return {"ms": rounds.medians(1e3), "ratios": {LATENCY: rounds.ratio("deployed", "freeze")}}


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as name:
        print(json.dumps(compare(sys.argv[1], int(sys.argv[2]), Path(name))))
