"""Classifies a picture with ResNet-50 in two processes. The first compiles it, and the second finds it in the cache."""

import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WEIGHTS = "timm/resnet50.a1_in1k"
TIMED_SECONDS = 2
# Other work may take this much of a core, and this share of the cores that the model's threads leave free.
HARMLESS_CORES = 0.25
HARMLESS_SHARE = 0.25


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


def seconds_of_others() -> float:
    """The time that this process's cores have spent on anything else, the host of a virtual machine included."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    # User, nice, system, and stolen time.
    ticks = sum(int(row[column]) for row in rows if row[0] in cores for column in (1, 2, 3, 8))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def compare_speeds(model: Any, fast: Any, picture: Any, threads: int) -> None:
    """PyTorch's threads spin as they wait for each other, so beside any other load a ratio would flatter SOL."""

    def timed(version: Any) -> float:
        start = time.perf_counter()
        version(picture)
        return time.perf_counter() - start

    start, others = time.perf_counter(), seconds_of_others()
    rounds = [(timed(model), timed(fast))]
    while time.perf_counter() - start < TIMED_SECONDS:
        rounds.append((timed(model), timed(fast)))
    busy_cores = (seconds_of_others() - others) / (time.perf_counter() - start)
    if busy_cores > HARMLESS_CORES + HARMLESS_SHARE * max(len(os.sched_getaffinity(0)) - threads, 0):
        print(f"The machine is busy: other work took {busy_cores:.1f} cores meanwhile, so the speeds are not compared.")
        return
    eager, compiled = (1e3 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    ratio = statistics.median(theirs / ours for theirs, ours in rounds)
    print(f"PyTorch takes {eager:.1f} ms and SOL {compiled:.1f} ms: {ratio:.2f} times as fast.")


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

    compare_speeds(model, fast, picture, torch.get_num_threads())


@contextlib.contextmanager
def own_daemon() -> Iterator[Path]:
    """Yields its socket. A script would start a daemon by itself, but this one has an empty cache, and leaves none."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        socket = Path(folder, "socket")
        with subprocess.Popen(["sold", f"--socket={socket}", f"--store={folder}/store"], stderr=log) as daemon:
            try:
                while not socket.exists():
                    if daemon.poll() is not None:
                        sys.exit(Path(log.name).read_text())
                    time.sleep(0.01)
                yield socket
            finally:
                daemon.terminate()


def main() -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SOL_")}
    with own_daemon() as socket:
        env |= {"SOL_SOCKET": str(socket), "HF_HUB_VERBOSITY": "error"}
        for title in ("First process, with an empty cache", "Second process"):
            print(f"\n== {title}", flush=True)
            if subprocess.run([sys.executable, "-u", __file__, "classify"], env=env, check=False).returncode != 0:
                sys.exit(1)
            env["HF_HUB_OFFLINE"] = "1"  # The weights have been downloaded by now, or cannot be.


if __name__ == "__main__":
    classify() if sys.argv[1:] == ["classify"] else main()
