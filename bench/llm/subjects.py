"""The models, and text for them. Those that are not published have seeded weights, in shapes that are."""

import pydoc_data.topics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

KEPT = Path(__file__).parents[2] / "build" / "llm"
_PUBLISHED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def _sizes(layers: int, width: int, inner: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "pad_token_id": 0,
    }


# Llama 3.2 1B, and the first layers of Qwen2.5-0.5B, Gemma 3 270M, Phi-3-mini and Granite 3.0 1B-A400M.
_SEEDED: dict[str, Callable[[], Any]] = {
    "llama-1b": lambda: transformers.LlamaConfig(**_sizes(16, 2048, 8192, 32, 8, 128256)),
    "qwen": lambda: transformers.Qwen2Config(**_sizes(8, 896, 4864, 14, 2, 32000)),
    "gemma": lambda: transformers.Gemma3TextConfig(**_sizes(12, 640, 2048, 4, 1, 32000), sliding_window=32),
    "phi": lambda: transformers.Phi3Config(**_sizes(2, 3072, 8192, 32, 32, 32064)),
    "experts": lambda: transformers.MixtralConfig(
        **_sizes(4, 1024, 512, 16, 8, 32000), num_local_experts=32, num_experts_per_tok=8
    ),
}


def load(name: str, dtype: torch.dtype | None = None) -> Any:
    """From a checkpoint, and by default in its dtype."""
    source = _PUBLISHED.get(name) or KEPT / name
    if isinstance(source, Path) and not (source / "model.safetensors").exists():
        torch.manual_seed(0)
        seeded = transformers.AutoModelForCausalLM.from_config(_SEEDED[name](), dtype=torch.bfloat16)
        seeded.save_pretrained(source)
    return getattr(transformers, _CLASSES.get(name, "AutoModelForCausalLM")).from_pretrained(
        source, dtype=dtype or "auto"
    )


def tokens_of(text: str, rows: int, length: int) -> torch.Tensor:
    """Passages from all over the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_PUBLISHED["smollm2-135m"])
    tokens: torch.Tensor = tokenizer(" ".join(text.split()), return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: len(tokens) // rows * rows].view(rows, -1)[:, :length].contiguous()


def judged_text() -> str:
    """Python's language reference."""
    return " ".join(pydoc_data.topics.topics.values())


def calibration_text() -> str:
    """The descriptions of scikit-learn's data sets."""
    import sklearn

    return " ".join(file.read_text() for file in sorted(Path(sklearn.__file__).parent.glob("datasets/descr/*.rst")))
