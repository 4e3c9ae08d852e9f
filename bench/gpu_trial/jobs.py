"""Runs a part's jobs, each in a process and with a daemon of its own, until the part's time is up."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .target import ROOT, ROW

PASSED, FAILED, STOPPED, NOT_RUN = "passed", "FAILED", "OUT OF TIME", "NOT RUN"


@dataclass(frozen=True)
class Job:
    name: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    most_seconds: float = 300  # So that one that hangs leaves time for the others.


@dataclass(frozen=True)
class Batch:
    """Its jobs end before the next batch's begin."""

    jobs: list[Job]
    at_once: int = 1


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""

    def rows(self) -> list[dict[str, Any]]:
        return [json.loads(line.removeprefix(ROW)) for line in self.output.splitlines() if line.startswith(ROW)]

    def last_words(self) -> str:
        return next((line for line in reversed(self.output.splitlines()) if line.strip() and ROW not in line), "")


def _end_daemon(env: dict[str, str]) -> None:
    """`solctl stop` would wait for the compile in hand."""
    with contextlib.suppress(subprocess.SubprocessError, ProcessLookupError):
        status = subprocess.run(["solctl", "status", "--json"], env=env, capture_output=True, timeout=5, check=True)
        os.kill(json.loads(status.stdout)["pid"], signal.SIGKILL)


def run(job: Job, deadline: float) -> Outcome:
    start = time.monotonic()
    if start >= deadline:
        return Outcome(job.name, NOT_RUN)
    folder = Path(tempfile.mkdtemp(prefix="trial-"))
    folder.chmod(0o755)
    # Every cache starts empty. Inductor keeps its precompiled headers under TMPDIR.
    caches = ("SOL_CWD", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CONFIG_HOME")
    env = os.environ | {name: str(folder / name.lower()) for name in caches} | {"TMPDIR": str(folder)}
    env |= {"HF_HUB_OFFLINE": "1"} | job.env
    with (folder / "output").open("w+", errors="replace") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            process = subprocess.Popen(job.command, cwd=ROOT, env=env, start_new_session=True, **streams)
        except OSError as error:
            return Outcome(job.name, FAILED, output=str(error))
        try:
            verdict = FAILED if process.wait(min(deadline - start, job.most_seconds)) else PASSED
        except subprocess.TimeoutExpired:
            verdict = STOPPED
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            _end_daemon(env)
        output.seek(0)
        outcome = Outcome(job.name, verdict, time.monotonic() - start, output.read())
    shutil.rmtree(folder, ignore_errors=True)
    return outcome


def run_all(batches: list[Batch], deadline: float) -> Iterator[Outcome]:
    for batch in batches:
        with ThreadPoolExecutor(batch.at_once) as pool:
            yield from pool.map(lambda job: run(job, deadline), batch.jobs)
