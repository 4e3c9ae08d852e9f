"""Classifies a picture with ResNet-50 in two processes. The first compiles it, and the second finds it in the cache."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

WEIGHTS = "timm/resnet50.a1_in1k"


def load_model() -> tuple[Any, bool]:
    """The model, and whether it is pretrained."""
    import timm

    print(f"Loading {WEIGHTS}.")
    try:
        return timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True).eval(), True
    except Exception as error:  # The hub's client has a class for each way to fail.
        print(f"{WEIGHTS} cannot be downloaded ({type(error).__name__}), so the weights are random.", flush=True)
        return timm.create_model("resnet50").eval(), False


def load_picture(model: Any) -> Any:
    import timm.data
    from PIL import Image

    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return transform(Image.open(Path(package.origin).parent / "datasets/images/china.jpg"))[None]


def classify() -> None:
    import timm.data
    import torch

    import sol

    torch.set_grad_enabled(False)
    model, pretrained = load_model()
    picture = load_picture(model)

    sol.config["strict"] = True
    start = time.perf_counter()
    fast = sol.optimize(model)
    logits = fast(picture)
    elapsed = time.perf_counter() - start
    print(f"First result after {elapsed:.1f} s, with {sol.stats()['kernels_compiled']} kernels compiled.")

    if pretrained:
        best = logits.softmax(1)[0].topk(3)
        name = timm.data.ImageNetInfo().index_to_description
        guesses = (f"{name(int(i)).split(',')[0]} {float(p):.0%}" for p, i in zip(*best, strict=True))
        print(f"scikit-learn's picture of the Summer Palace looks like: {', '.join(guesses)}.")

    expected = model(picture)
    error = float((logits - expected).abs().max() / expected.abs().max())
    print(f"It differs from PyTorch's result by {error:.0e} of the largest output.")
    if not error <= 1e-4:
        sys.exit("That is too much.")

    times: list[list[float]] = [[], []]
    for _ in range(15):
        for runner, seconds in zip((model, fast), times, strict=True):
            start = time.perf_counter()
            runner(picture)
            seconds.append(time.perf_counter() - start)
    eager, compiled = (1e3 * statistics.median(seconds) for seconds in times)
    print(f"PyTorch takes {eager:.1f} ms and SOL {compiled:.1f} ms: {eager / compiled:.2f} times as fast.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SOL_")} | {"SOL_CWD": folder}
        env["HF_HUB_VERBOSITY"] = "error"
        try:
            for title in ("First process, with an empty cache", "Second process"):
                print(f"\n== {title}", flush=True)
                if subprocess.run([sys.executable, "-u", __file__, "classify"], env=env, check=False).returncode != 0:
                    sys.exit(1)
                env["HF_HUB_OFFLINE"] = "1"  # The weights have been downloaded by now, or cannot be.
        finally:
            subprocess.run(["solctl", "stop"], env=env, stdout=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    classify() if sys.argv[1:] == ["classify"] else main()
