"""SOL_CLEAR_CACHE, which clears the cache once for all the processes of a job."""

import os

from sol import _native

from .choices import environment_switch


def _job_token() -> str:
    """Equal in all the processes of one job: the ranks of a launcher, and the children of a script."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        own = f"torchrun {os.getppid()}"
    elif "SLURM_STEP_ID" in env and env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        own = f"slurm {env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    else:
        own = os.urandom(16).hex()
    return env.setdefault("SOL_JOB", own)


_pending_job = [_job_token()] if environment_switch("SOL_CLEAR_CACHE") else []


def clear_cache_if_asked() -> None:
    """Call it before the process's first request."""
    for job in _pending_job:
        _native.clear_cache(job)
    _pending_job.clear()
