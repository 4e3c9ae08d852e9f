"""The names of the jobs and the figures, and their targets."""

from summary import Targets

PREFIX = "llm-"
LLAMAS = ("smollm2-135m", "smollm2-360m", "llama-1b")
OTHERS = ("gpt2", "qwen", "gemma", "phi", "experts", "t5", "whisper")
JOBS = [PREFIX + name for name in LLAMAS + OTHERS]

LEAST_LEAD = 1.25
LEAST_SHARE = 0.9

DECODING = "decoding / llama.cpp's"
SHARE = "decoding / bandwidth"
FROZEN_SHARE = "decoding with freeze / bandwidth"
EITHER = f"better of those over {LEAST_LEAD} and {LEAST_SHARE}"
LONG = "after 4,096 tokens / llama.cpp's"
PROMPT = "prompt / llama.cpp's"
BATCH = "time for 4 rows / for 1"
HOST = "host's share of a token"
DIVERGENCE = "KL divergence / llama.cpp's"
CALIBRATED = "calibrated KL / llama.cpp's"
BYTES = "bytes of weights / llama.cpp's"
RESIDENT = "resident memory / weights"
GAIN = "generating / eager's"

_QUANTISED: Targets = {
    EITHER: (1, True),
    LONG: (1.4, True),
    PROMPT: (2, True),
    HOST: (0.1, False),
    DIVERGENCE: (1, False),
    BYTES: (1, False),
}
TARGETS: Targets = {
    **{f"{precision}: {name}": bound for precision in ("int4", "int8") for name, bound in _QUANTISED.items()},
    f"int4: {CALIBRATED}": (0.7, False),
    f"bfloat16: {SHARE}": (0.8, True),
    **{f"{precision}: {GAIN}": (1, True) for precision in ("defaults", "int8", "int4")},
}


def modes_of(job: str) -> tuple[str, ...]:
    """Each has a process of its own."""
    return ("int4", "int8", "bfloat16", "errors") if job.removeprefix(PREFIX) in LLAMAS else ("gains",)
