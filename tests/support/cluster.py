"""A real Redis server, and machines that are each a daemon with a store and a key of its own."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

from harness import Site, finish, wait_for

JOB = Path(__file__).with_name("cluster_job.py")
# Debian's redis-tools has the server under another name, and starts no service.
SERVER = shutil.which("redis-server") or shutil.which("redis-check-rdb")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Redis:
    """The tests look at it through its Unix socket."""

    def __init__(self, folder):
        self.socket, self.port, self.process = folder / "redis", free_port(), None
        self.url, self.login = f"redis://127.0.0.1:{self.port}", []

    def start(self, *options):
        places = ["--bind", "127.0.0.1", "--port", self.port, "--unixsocket", self.socket, "--dir", self.socket.parent]
        words = ["redis-server", *places, "--save", "", *options]
        self.process = subprocess.Popen(list(map(str, words)), executable=SERVER, stdout=subprocess.DEVNULL)
        wait_for(lambda: self("ping"))
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __call__(self, *words, last=None):
        command = ["redis-cli", "-s", self.socket, "--raw", *self.login, *["-x"] * (last is not None), *words]
        return subprocess.run(command, input=last, capture_output=True, check=False).stdout.removesuffix(b"\n")

    def names(self, start):
        """`start` is "entry:" and a kind's letter, or "lease"."""
        return sorted(self("keys", f"sol:1:{start}*").decode().split())


class Machine(Site):
    def __init__(self, folder, redis):
        super().__init__(folder)
        self.redis, self.key = redis, Path(f"{folder}.key")
        self.public = self.report("keys", "generate", self.key)["public"]

    def join(self, trusted, top="", **settings):
        """A setting of None is left out."""
        self.solctl("stop")
        # Many daemons on a busy machine may need longer than the default.
        usual = {"url": self.redis.url, "signing_key": str(self.key), "timeout": 30}
        settings = usual | {"trusted_keys": [machine.public for machine in trusted]} | settings
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if value is not None]
        self.configure("\n".join([top, "[remote]", *lines]))
        return self

    def begin(self, **job):
        return self.python(JOB, json.dumps(job))

    def run(self, **job):
        """Fails unless compiled code gives NumPy's result."""
        return outcome_of(self.begin(**job))

    def status(self):
        return self.report("status")

    def log(self):
        return next(self.folder.rglob("sold.log")).read_text()


def outcome_of(process):
    outcome = finish(process)
    return outcome | {"warnings": [line for line in outcome["log"].splitlines() if "warning:" in line]}
