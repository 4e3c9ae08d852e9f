"""Records a stack of recurrent layers with dropout as its layers, with a call of dropout between each two."""

from typing import Any

import torch

NAMES = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")


def drops(named: dict[str, Any]) -> bool:
    return bool(named["train"] and named["dropout"])


def layer_by_layer(func: Any, named: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Calls `func` once for each layer, and returns what one call would."""
    layers, directions = named["num_layers"], 2 if named["bidirectional"] else 1
    each = len(named["params"]) // layers
    name = "data" if "data" in named else "input"
    flips = named.get("batch_first", False)
    x, lasts = named[name].transpose(0, 1) if flips else named[name], []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        first = named["hx"][rows] if isinstance(named["hx"], torch.Tensor) else [part[rows] for part in named["hx"]]
        own = {name: x, "hx": first, "params": named["params"][layer * each : (layer + 1) * each]}
        x, *last = func(**named | own | {"num_layers": 1, "dropout": 0.0} | ({"batch_first": False} if flips else {}))
        lasts.append(last)
        if layer < layers - 1:
            x = torch.dropout(x, named["dropout"], True)
    return x.transpose(0, 1) if flips else x, *(torch.cat(state) for state in zip(*lasts, strict=True))
