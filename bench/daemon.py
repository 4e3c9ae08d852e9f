"""The daemon under load. It needs a SOL_CWD of its own, and prints JSON."""

import contextlib
import hashlib
import json
import multiprocessing
import os
import random
import re
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rounds import Rounds
from sol import _native

CLIENTS = 256
ENTRIES = 100_000
HITS_A_ROUND = 1000
ROUNDS = 4
# Each figure's most.
TARGETS = {
    "compiles for 256 clients": 1,
    "hit, median, ms": 5,
    "hit, 99th percentile, ms": 5,
    "the same with 100,000 entries, ms": 5,
    "median hit, 100,000 entries / few": 1.1,
    "idle daemon, MB": 50,
    "idle daemon with 100,000 entries, MB": 50,
    "tenfold graph: time": 12,
    "tenfold graph: time, kernels cached": 12,
    "tenfold graph: memory": 12,
}

Request = dict[str, Any]


class Quiet:
    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None:
        pass

    def progress(self, stage: str, done: int, total: int) -> None:
        pass


def solctl(*words: str) -> Any:
    return json.loads(subprocess.check_output(["solctl", *words, "--json"]))


def ask(request: Request) -> tuple[bool, float]:
    """Whether it was a hit, and the seconds from connecting to having the plan's bytes."""
    message = _native.CompileRequest(
        framework="pytorch",
        name="Ensemble",
        network=_native.NetworkRequest(request["model"], request["dimensions"]),
        place=_native.Place("cpu", request["threads"]),
        autotuning=False,
        compile=True,
        budget=0,
        determinism=request.get("determinism", 0),
    )
    start = time.perf_counter()
    return _native.request_plan(message, Quiet()).hit, time.perf_counter() - start


@contextlib.contextmanager
def shared_daemon(name: str) -> Iterator[int]:
    folder = Path(os.environ["SOL_CWD"], name)
    folder.mkdir()
    os.environ["SOL_SOCKET"] = str(folder / "sock")
    flags = ["--socket", f"{folder}/sock", "--admin-socket", f"{folder}/admin", "--store", f"{folder}/store"]
    with subprocess.Popen(["sold", "--shared", "--config", os.devnull, *flags], stderr=subprocess.DEVNULL) as daemon:
        try:
            while (
                subprocess.run(["solctl", "status"], capture_output=True, check=False).returncode
                and daemon.poll() is None
            ):
                time.sleep(0.05)
            yield daemon.pid
        finally:
            daemon.kill()


def memory(pid: int, field: str) -> float:
    return 1024e-6 * int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0])


def _join_crowd(request: Request, barrier: Any) -> None:
    barrier.wait()
    ask(request)


def compiles_for_a_crowd(request: Request) -> int:
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(CLIENTS)
    clients = [context.Process(target=_join_crowd, args=(request, barrier)) for _ in range(CLIENTS)]
    for client in clients:
        client.start()
    for client in clients:
        client.join()
    status = solctl("status")
    if status["hits"] + status["compiles"] != CLIENTS:
        sys.exit(f"not every client was answered: {status}")
    return int(status["compiles"])


def fill_store() -> None:
    """With kernels of 4 kB that do not compress, through an export."""

    def encoded(schema: str, kind: str, message: Any) -> bytes:
        includes = Path(shutil.which("capnp") or "/usr/bin/capnp").parents[1] / "include"
        command = ["capnp", "convert", f"-I{includes}", "json:binary", str(Path(__file__).parents[1] / schema), kind]
        return subprocess.check_output(command, input=json.dumps(message).encode())

    kernel = encoded("sdk/schemas/device.capnp", "KernelObject", {"code": list(b"?" * 4000)})
    entry = {"kind": ord("k"), "record": {"fields": [{"label": "kernel", "value": "!" * 64}], "value": list(kernel)}}
    pattern, checksum = encoded("cache/store/records.capnp", "Exported", {"entries": [entry] * 100}), b""
    file, draw = Path(os.environ["SOL_CWD"], "export"), random.Random(0)
    with file.open("wb") as out:
        out.write(b"SOL cache export 1\n")
        for number in range(ENTRIES // 100 + 1):
            batch = re.sub(rb"!{64}", lambda _: draw.randbytes(32).hex().encode(), pattern)
            batch = re.sub(rb"\?{4000}", lambda _: draw.randbytes(4000), batch) if number < ENTRIES // 100 else b""
            checksum = hashlib.blake2b(checksum + batch, digest_size=32).hexdigest().encode()
            out.write(struct.pack("<I", len(batch)) + batch + checksum)
    if solctl("cache", "import", str(file))["added"] != ENTRIES:
        sys.exit("the store did not take the entries")


def _keep_compiling(request: Request, first: int) -> None:
    for threads in range(first, first + 1000):  # Each count needs kernels of its own.
        ask(request | {"threads": threads})


def hits_while_compiling(request: Request, large: Request, turn: int) -> list[float]:
    compiler = multiprocessing.get_context("fork").Process(target=_keep_compiling, args=(large, 100 + 10 * turn))
    compiler.start()
    try:
        while not any(job["stage"] == "compiling" for job in solctl("top")["jobs"]):
            time.sleep(0.05)
        times = []
        for _ in range(HITS_A_ROUND):
            time.sleep(0.005)
            times.append(1e3 * ask(request)[1])
        return times
    finally:
        compiler.kill()
        compiler.join()


def serving(request: Request, large: Request) -> list[float]:
    with shared_daemon("few") as few, shared_daemon("many") as many:
        fill_store()
        ask(request)
        os.environ["SOL_SOCKET"] = f"{os.environ['SOL_CWD']}/few/sock"
        compiles = compiles_for_a_crowd(request)
        times: dict[str, list[float]] = {"few": [], "many": []}
        medians: dict[str, list[float]] = {"few": [], "many": []}
        for turn in range(ROUNDS):
            for name, seen in times.items():
                os.environ["SOL_SOCKET"] = f"{os.environ['SOL_CWD']}/{name}/sock"
                seen += (hits := hits_while_compiling(request, large, turn))
                medians[name].append(statistics.median(hits))
        time.sleep(5)
        tails = [statistics.quantiles(seen, n=100)[98] for seen in times.values()]
        median, crowded = statistics.median(times["few"]), Rounds(medians).ratio("many", "few")
        return [compiles, median, *tails, crowded, memory(few, "VmRSS"), memory(many, "VmRSS")]


def cost_of(request: Request) -> list[float]:
    """On a private daemon, whose workers are all still there afterwards. Memory is the sum of the peaks."""
    subprocess.run(["solctl", "stop"], capture_output=True, check=True)
    solctl("cache", "clear")
    pid = solctl("status")["pid"]
    cold = ask(request)[1]
    cached = min(ask(request | {"determinism": flags})[1] for flags in (1, 2, 3))
    workers = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [cold, cached, sum(memory(process, "VmHWM") for process in [pid, *workers])]


def growth(request: Request, large: Request) -> list[float]:
    os.environ.pop("SOL_SOCKET", None)
    runs = [[b / a for a, b in zip(cost_of(request), cost_of(large), strict=True)] for _ in range(3)]
    return [statistics.median(ratios) for ratios in zip(*runs, strict=True)]


if __name__ == "__main__":
    recorder = [sys.executable, str(Path(__file__).with_name("traces.py"))]
    one, ten = (json.loads(subprocess.check_output([*recorder, copies])) for copies in ("1", "10"))
    print(json.dumps(dict(zip(TARGETS, serving(one, ten) + growth(one, ten), strict=True))))
