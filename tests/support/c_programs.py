"""Builds C programs against deployed models, for this machine and for AArch64 under qemu."""

import os
import subprocess

import numpy as np
import torch
from torch import nn

from harness import ROOT, assert_close

PROGRAMS = ROOT / "tests/deploy/programs"
ARM_CC = "aarch64-linux-gnu-gcc"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
SYSTEM_LIBRARIES = {"linux-vdso", "ld-linux-x86-64", "ld-linux-aarch64", "libc", "libdl", "libm", "libpthread"}


def run(*words, cwd=None, env=None, check=True):
    """By default with nothing of SOL's in its environment."""
    env = {"PATH": os.defpath} if env is None else env
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done.stdout if check else done


def libraries_of(file):
    return {os.path.basename(line.split()[0]).partition(".so")[0] for line in run("ldd", file).splitlines()}


def arm_kernels_in(file):
    """Disassembles the object that a deployed model's object holds."""
    contents = file.read_bytes()
    (kernels := file.with_name("kernels.o")).write_bytes(contents[contents.index(b"\x7fELF", 1) :])
    return run("aarch64-linux-gnu-objdump", "-d", kernels)


def build(source, folder, *words, compiler="cc"):
    flags = ["-Wall", "-Werror", "-I.", "-L.", "-Wl,-rpath,$ORIGIN", "-pthread"]
    run(compiler, source, "-o", "program", *flags, *words, "-ldl", cwd=folder)
    return folder / "program"


def small_cnn():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    model(torch.randn(4, 3, 16, 16))
    return model.eval(), lambda batch: [torch.randn(batch, 3, 16, 16)]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, tokens, mask):
        hidden = self.layer(self.embedding(tokens), src_key_padding_mask=mask == 0)
        return {"first": hidden[:, 0], "scores": hidden.mT.softmax(-1)}


def small_encoder():
    return Encoder().eval(), lambda batch: [torch.randint(50, (batch, 7)), masks(batch, 7)]


def masks(batch, length):
    """The first row has no padding."""
    return (torch.arange(length) < length - torch.arange(batch)[:, None]).long()


def tensors_of(result):
    return [result] if torch.is_tensor(result) else list(result.values() if isinstance(result, dict) else result)


def check_program(folder, models, batches, prefix=()):
    """Runs what was built from two_models.c, which must give PyTorch's results. Returns its lines."""
    expected = {}
    for name, (model, inputs_for) in zip(("first", "second"), models, strict=True):
        for batch in batches:
            inputs = inputs_for(batch)
            for number, x in enumerate(inputs):
                x.numpy().tofile(folder / f"{name}-{batch}-{number}.in")
            with torch.enable_grad():  # Or PyTorch's fused encoder would leave the padding out.
                results = tensors_of(model(*inputs))
            expected |= {f"{name}-{batch}-{number}.out": y.detach().numpy() for number, y in enumerate(results)}
    lines = run(*prefix, "./program", *batches, cwd=folder).splitlines()
    for file, y in expected.items():
        assert_close(np.fromfile(folder / file, y.dtype).reshape(y.shape), y)
    return lines
