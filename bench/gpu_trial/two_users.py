"""Two users train one model on the GPU through ``sold --shared``. The second must find all that the first has made."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .target import Target, report

SERVICE, USERS = 61000, (61001, 61002)
# The counters of a process that has found its one plan in the store, and has called it once.
OF_A_HIT = {"networks_compiled": 0, "network_hits": 1, "kernels_compiled": 0, "tuning_trials": 0, "compiled_calls": 1}
START_SECONDS = 30


def train(tunes: bool) -> None:
    """As a user. SOL's own matmul is tuned, and a plan with library calls is not."""
    import torch

    import sol

    target = Target.of_this_job()
    target.enter()
    sol.config["strict"] = True
    if tunes:
        sol.config["libraries"] = "never"
    width = 32 if target.small else 1024
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU()).to(target.device)
    x = torch.randn(width, width).to(target.device)
    start = time.perf_counter()
    ours = torch.autograd.grad(sol.optimize(model)(x).sum(), list(model.parameters()))
    target.synchronize()
    seconds = time.perf_counter() - start
    theirs = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    torch.testing.assert_close([g.cpu() for g in ours], [g.cpu() for g in theirs], rtol=1e-3, atol=1e-3)
    print(json.dumps({"first s": seconds} | {name: sol.stats()[name] for name in OF_A_HIT}))


def as_user(uid: int, folder: Path, task: str) -> dict[str, Any]:
    (home := folder / str(uid)).mkdir(exist_ok=True)
    os.chown(home, uid, uid)
    own = {"HOME": str(home), "TMPDIR": str(home), "CUDA_CACHE_PATH": str(home), "USER": f"user{uid}"}
    env = {name: value for name, value in os.environ.items() if name != "SOL_CWD"} | own
    # It may read this Python wherever that is, and write to nothing but its home.
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading, sys.executable]
    output = subprocess.check_output(
        [*command, "-m", "gpu_trial.two_users", task], env=env | {"SOL_SOCKET": str(folder / "run/sock")}, text=True
    )
    row: dict[str, Any] = {"user": uid, "task": task} | json.loads(output.splitlines()[-1])
    report(row)
    return row


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("only root can be two users")
    (folder := Path(tempfile.mkdtemp())).chmod(0o755)
    (folder / "store").mkdir(0o700)
    os.chown(folder / "store", SERVICE, SERVICE)
    (folder / "sold.toml").touch()
    places = {"config": "sold.toml", "store": "store", "socket": "run/sock", "admin-socket": "admin/sock"}
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    flags = [f"--{flag}={folder / name}" for flag, name in places.items()]
    with subprocess.Popen(["sold", "--shared", *flags], env=env) as daemon:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (folder / "run/sock").exists():
                if daemon.poll() is not None or time.monotonic() > deadline:
                    sys.exit("the shared daemon has not started")
                time.sleep(0.1)
            rows = {task: [as_user(uid, folder, task) for uid in USERS] for task in ("train", "tune")}
        finally:
            daemon.kill()
    if any(second[name] != count for _, second in rows.values() for name, count in OF_A_HIT.items()):
        sys.exit("the second user has not found the first one's plan")
    if not rows["tune"][0]["tuning_trials"]:
        sys.exit("the shared daemon has tuned nothing")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(tunes=sys.argv[1] == "tune")
    else:
        main()
