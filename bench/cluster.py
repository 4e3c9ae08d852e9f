"""The remote tier, on a Redis server of this machine: a first result from it, and what it costs the server."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rounds import Rounds

Environment = dict[str, str]

ROUNDS = 5
FIRST_RESULT = "first result: from the remote / local hit"
TARGETS = {FIRST_RESULT: (2.0, False)}
KINDS = {"p": "plan", "k": "kernels", "t": "tuning records"}


def solctl(env: Environment, *words: str) -> Any:
    return json.loads(subprocess.check_output(["solctl", *words, "--json"], env=env))


class Server:
    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = str(listener.getsockname()[1])

    def __call__(self, *words: str) -> str:
        command = ["redis-cli", "-p", self.port, *words]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def commands(self) -> int:
        """The daemons', since the last call."""
        calls = re.findall(r"cmdstat_(?:get|set|del|pexpire):calls=(\d+)", self("info", "commandstats"))
        self("config", "resetstat")
        return sum(map(int, calls))

    def rate(self, *words: str) -> float:
        """Of a command, for each second, from 50 connections."""
        command = ["redis-benchmark", "-p", self.port, "--csv", "-n", "20000", *words]
        return float(subprocess.check_output(command, text=True).splitlines()[-1].split('","')[1])


@contextlib.contextmanager
def serving(folder: str) -> Iterator[Server]:
    server = Server()
    words = ["redis-server", "--bind", "127.0.0.1", "--port", server.port, "--save", "", "--dir", folder]
    # Debian's redis-tools has the server under another name, and starts no service.
    program = shutil.which("redis-server") or shutil.which("redis-check-rdb")
    with subprocess.Popen(words, executable=program, stdout=subprocess.DEVNULL) as process:
        try:
            while not server("ping") and process.poll() is None:
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def measure(env: Environment, start: Callable[[Environment], float]) -> dict[str, Any]:
    """`start` gives the seconds to a first result. Each has a new daemon, already up, and each fetch a new store."""
    folder = env["SOL_CWD"]

    def timed(machine: str, counter: str | None) -> float:
        own = env | {"SOL_CWD": f"{folder}/{machine}", "XDG_CONFIG_HOME": folder}
        try:
            solctl(own, "plugins")
            seconds, status = start(own), solctl(own, "status")
        finally:
            subprocess.run(["solctl", "stop"], env=own, check=True, capture_output=True)
        if [name for name in ("compiles", "remote_hits") if status[name]] != [counter] * bool(counter):
            raise RuntimeError(f"the plan did not come from where it should: {status}")
        return seconds

    with serving(folder) as server:
        solctl(env, "keys", "generate", f"{folder}/key")
        Path(folder, "sol").mkdir()
        settings = f'[remote]\nurl = "redis://127.0.0.1:{server.port}"\nsigning_key = "../key"\n'
        Path(folder, "sol/sold.toml").write_text(settings)
        compiling = timed("maker", "compiles")
        figures: dict[str, float] = {"commands of the machine that compiles": server.commands()}
        rounds = Rounds.of(
            {"from the remote": timed(f"new {each}", "remote_hits"), "local hit": timed(f"new {each}", None)}
            for each in range(ROUNDS)
        )
        figures["commands of a machine that fetches"] = server.commands() / ROUNDS
        for letter, kind in KINDS.items():
            names = server("keys", f"sol:1:entry:{letter}*").split()
            figures[f"{kind}: entries"] = len(names)
            figures[f"{kind}: kB"] = sum(int(server("strlen", name)) for name in names) / 1e3
        figures["server: plans a second"] = server.rate("get", server("keys", "sol:1:entry:p*").split()[0])
        figures["server: looks at a lease a second"] = server.rate("get", "sol:1:lease:")
    return {
        "first_result_s": {"compiled": compiling} | rounds.medians(),
        "ratios": {FIRST_RESULT: rounds.ratio("from the remote", "local hit")} | figures,
    }
