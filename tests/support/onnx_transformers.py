"""Exports BERT and GPT-2 from transformers, and fuses them with onnxruntime.transformers.optimizer."""

import torch
from onnxruntime.transformers import optimizer


class Encoder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask, segments):
        return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=segments).last_hidden_state


class Decoder(torch.nn.Module):
    """GPT-2 with a KV cache of [2, batch, head, token, width] for each layer.

    The optimizer only recognizes GPT-2's attention in the form that transformers 4 gave it, so that is written out.
    """

    def __init__(self, gpt2):
        super().__init__()
        self.gpt2 = gpt2
        longest = gpt2.config.n_positions
        self.register_buffer("visible", torch.ones(1, 1, longest, longest, dtype=torch.bool).tril())

    def attend(self, layer, x, padding, past):
        parts = layer.c_attn(x).split(layer.embed_dim, dim=2)
        query, key, value = (
            part.view(*part.shape[:2], layer.num_heads, layer.head_dim).permute(0, 2, 1, 3) for part in parts
        )
        key, value = torch.cat([past[0], key], dim=-2), torch.cat([past[1], value], dim=-2)
        scores = query @ key.transpose(-1, -2) / layer.head_dim**0.5
        queries, keys = query.size(-2), key.size(-2)
        scores = torch.where(self.visible[:, :, keys - queries : keys, :keys], scores, torch.finfo(x.dtype).min)
        mixed = (torch.softmax(scores + padding, -1) @ value).permute(0, 2, 1, 3)
        return layer.c_proj(mixed.reshape(*mixed.shape[:2], layer.embed_dim)), torch.stack([key, value])

    def forward(self, ids, positions, mask, *pasts):
        body = self.gpt2.transformer
        x = body.wte(ids) + body.wpe(positions)
        padding = (1.0 - mask.view(ids.size(0), -1)[:, None, None, :].float()) * -10000.0
        presents = []
        for block, past in zip(body.h, pasts, strict=True):
            attended, present = self.attend(block.attn, block.ln_1(x), padding, past)
            x = attended + x
            x = x + block.mlp(block.ln_2(x))
            presents.append(present)
        return self.gpt2.lm_head(body.ln_f(x)), *presents


def _export(module, example, inputs, outputs, path):
    """`inputs` and `outputs` have the open axes of each name."""
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
    torch.onnx.export(module.eval(), example, str(path), dynamo=False, opset_version=17, **names)
    return path


TOKENS = {0: "batch", 1: "sequence"}


def export_bert(bert, path):
    bert.set_attn_implementation("eager")  # The optimizer does not recognize the default, sdpa.
    ids = torch.ones(2, 7, dtype=torch.long)
    inputs = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], TOKENS)
    return _export(Encoder(bert), (ids, ids.tril(5), ids * 0), inputs, {"last_hidden_state": TOKENS}, path)


def export_gpt2(gpt2, path):
    config = gpt2.config
    ids, layers = torch.ones(2, 5, dtype=torch.long), range(config.n_layer)
    pasts = [torch.zeros(2, 2, config.n_head, 3, config.n_embd // config.n_head) for _ in layers]
    inputs = {"input_ids": TOKENS, "position_ids": TOKENS, "attention_mask": {0: "batch", 1: "total"}}
    inputs |= {f"past_{i}": {1: "batch", 3: "past"} for i in layers}
    outputs = {"logits": TOKENS} | {f"present_{i}": {1: "batch", 3: "total"} for i in layers}
    return _export(Decoder(gpt2), (ids, ids * 2, torch.ones(2, 8, dtype=torch.long), *pasts), inputs, outputs, path)


def fuse(path, config):
    """Rewrites the file in place. `config` is the model's, from transformers."""
    sizes = config.num_attention_heads, config.hidden_size
    fused = optimizer.optimize_model(str(path), config.model_type, *sizes, opt_level=0)
    fused.save_model_to_file(str(path))
    return path
