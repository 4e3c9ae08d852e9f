"""llama.cpp, through its C interface, on files that are made from a transformers model."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

FORMATS = {"int4": "Q4_0", "int8": "Q8_0"}
_BATCH = 512

_silence = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)
llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
llama_cpp.llama_backend_init()


def _interleaved(weights: torch.Tensor, heads: int) -> torch.Tensor:
    """Rotary embeddings pair a head's two halves in transformers, and neighbours in llama.cpp."""
    return torch.unflatten(weights, 0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write_floats(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weights in model.named_parameters():
        if heads := rotated.get(name.split(".")[-2]):
            weights = _interleaved(weights, heads)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def file_of(model: Any, precision: str, folder: Path) -> Path:
    """As llama-quantize makes it with its defaults. It is kept for later runs."""
    path, floats, draft = (folder / f"{name}.gguf" for name in (FORMATS[precision], "floats", "draft"))
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write_floats(model, floats)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[precision]}")
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(draft), ctypes.byref(options)) != 0:
            raise RuntimeError(f"llama.cpp cannot quantise {floats}")
        floats.unlink()
        draft.rename(path)
    return path


class Llama:
    """One conversation, with llama.cpp's defaults but for the threads, which are PyTorch's."""

    def __init__(self, path: Path, context: int, flash_attention: bool = True) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = context, int(flash_attention)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.weight_bytes: int = llama_cpp.llama_model_size(model)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._length = 0

    def crop(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, length, -1)
        self._length = length

    def feed(self, tokens: list[int], every: bool = False) -> Any:
        """The logits of the last token, or of `every` one of a single batch. The next call overwrites them."""
        batch = self._batch
        for first in range(0, len(tokens), _BATCH):
            batch.n_tokens = len(part := tokens[first : first + _BATCH])
            for i, token in enumerate(part):
                batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, self._length + i, 1, 0
                batch.logits[i] = every or first + i == len(tokens) - 1
            if llama_cpp.llama_decode(self._context, batch) != 0:
                raise RuntimeError("llama.cpp cannot decode")
            self._length += len(part)
        shape = (len(tokens) if every else 1, self._vocabulary)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
