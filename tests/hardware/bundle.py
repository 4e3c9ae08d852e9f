"""Makes the folder of ./dev hardware-bundle: ``bundle.py STAGE FOLDER``."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
import transformers

import sol

MOST_BYTES = 64 << 20
# Every machine has these, and a driver needs that machine's own.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|pthread|rt|gcc_s|stdc\+\+)\.so|ld-linux")


def noise(tensor, count):
    """As in main.cpp."""
    x = (torch.arange(count) * 0x9E3779B1 + tensor * 0x85EBCA6B) & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return ((x ^ x >> 13) & 0xFFFF).double() / 0x8000 - 1


def networks():
    tokens = torch.arange(32).reshape(1, 32) * 7
    small = {"vocab_size": 1000, "num_hidden_layers": 2}
    bert = transformers.BertModel(transformers.BertConfig(**small)).eval()
    gpt = transformers.GPT2Model(
        transformers.GPT2Config(**small, use_cache=False, bos_token_id=0, eos_token_id=0)
    ).eval()
    yield "ResNet-50", torchvision.models.resnet50().eval(), torch.zeros(1, 3, 96, 96)
    yield "BERT, two layers", lambda ids: bert(ids).last_hidden_state, tokens
    yield "GPT-2, two layers", lambda ids: gpt(ids).last_hidden_state, tokens


def stored(name, model, example):
    """Gives the model the weights that the description stands for, which keep each layer's results near 1."""
    sol.config["strict"], sol.config["autotuning"] = True, False
    fast = sol.optimize(model, example, vdims=[False])
    (kind,) = fast._sol_dispatcher.direct.kinds.values()
    (variant,) = kind.variants
    (launch,) = variant.program.launches
    inputs = []
    for number, tensor in enumerate([example, *variant.parameters, *launch.scalars]):
        if tensor.dim() == 0 or not tensor.is_floating_point():
            inputs.append({"values": tensor.flatten().double().tolist()})
            continue
        if tensor is example:
            mean, spread = 0, 1
        elif tensor.dim() == 1:
            mean, spread = float(tensor.mean().round()), 0.1
        else:
            mean, spread = 0, math.sqrt(3 / tensor[0].numel())
        tensor.copy_((mean + spread * noise(number, tensor.numel())).view(tensor.shape))
        inputs.append({"mean": mean, "spread": spread})
    return {
        "name": name,
        "trace": launch.plan.network.model,
        "inputs": inputs,
        "result": model(example).flatten().tolist(),
    }


def copy_programs(stage, target):
    plugins = [f"{half}_{vendor}" for half in ("device", "runtime") for vendor in ("nvidia", "amd", "intel")]
    names = [
        "bin/sol-conformance",
        "bin/sol-hardware",
        *(f"lib/plugins/sol_{p}.so" for p in ["framework_pytorch", *plugins]),
    ]
    for name in [name for name in names if (stage / name).exists()]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "-o", target / name, stage / name], check=True)
        needed = subprocess.run(["ldd", stage / name], capture_output=True, text=True, check=True).stdout
        for library, path in re.findall(r"(\S+) => (\S+)", needed):
            if not SYSTEM_LIBRARIES.match(library) and not (target / "lib" / library).exists():
                (target / "lib").mkdir(exist_ok=True)
                shutil.copy(path, target / "lib" / library)


def main(stage, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        copy_programs(stage, Path(work, "sol"))
        Path(work, "networks.json").write_text(json.dumps([stored(*network) for network in networks()]))
        words = ["tar", "-cJf", folder / "sol.tar.xz", "-C", work, "sol", "networks.json"]
        subprocess.run(words, env=os.environ | {"XZ_OPT": "-T0 -4"}, check=True)
    shutil.copy(Path(__file__).with_name("check.sh"), folder)
    (folder / "version").write_text(sol.__version__)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"{folder}: {size / 2**20:.0f} MiB. Copy it to the machine, and run: ./check.sh nvidia")
    if size >= MOST_BYTES:
        sys.exit("that is past the limit of 64 MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
