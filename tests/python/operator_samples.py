"""Runs PyTorch's own operator samples through SOL. As a script, it runs them all and writes docs/operators.md."""

import argparse
import collections
import json
import sys
import textwrap
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils._pytree import tree_leaves, tree_map_only

import sol
from support import ROOT, counting

OPERATORS = {op.full_name: op for op in invocations.op_db if torch.float32 in op.supported_dtypes("cpu")}
OPERATORS |= {op.full_name: op for op in invocations.op_db if torch.int64 in op.supported_dtypes("cpu")}
# As a share of the result's largest finite element. Sixteen-bit floats get a few roundings.
SHARES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def as_model(op):
    """Results are copied, because SOL would leave a mere view of an argument to PyTorch, and compile nothing."""

    def model(first, args, kwargs):
        result = op.op(first, *args, **kwargs)
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.clone() if tensor.layout == torch.strided else tensor, result
        )

    return model


def run(model, sample):
    def copy(tensor):
        dense = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == tensor.nbytes
        return tensor.clone() if dense else tensor

    arguments = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    return tree_leaves((model(*arguments), [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]))


def compare(op, ours, theirs, dtype):
    for a, b in zip(ours, theirs, strict=True):
        if not torch.is_tensor(b):
            assert repr(a) == repr(b)
        elif op.has_nondeterministic_output or "empty" in op.name:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
        elif b.is_floating_point() and b.layout == torch.strided and b.numel():
            share = max(SHARES.get(b.dtype, 0), SHARES.get(dtype, 0))
            largest = max(float(b.double().nan_to_num(0, 0, 0).abs().max()), 0.1)
            torch.testing.assert_close(a, b, rtol=0, atol=share * largest, equal_nan=True)
        else:
            torch.testing.assert_close(a, b, equal_nan=True)


def outcomes(op, dtype, most=None):
    """For each sample, or for `most` spread over them: "compiled", "fallback", or the text of what went wrong."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    if most is not None and len(samples) > most:
        samples = [samples[(2 * i + 1) * len(samples) // (2 * most)] for i in range(most)]
    # The wrapper that reseeds around an operator would keep it from being recorded. Both runs are seeded anyway.
    unseeded = mock.patch.object(invocations, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    for sample in samples:
        with unseeded, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                theirs = run(as_model(op), sample)
            except (RuntimeError, AssertionError):
                continue  # PyTorch itself cannot run this sample here.
            try:
                with counting() as added:
                    ours = run(sol.optimize(as_model(op)), sample)
                compare(op, ours, theirs, dtype)
            except Exception as error:
                yield f"{sample.summary()}: {error!r}"
            else:
                yield "fallback" if added["eager_calls"] or added["fallback_ops"] else "compiled"


def table(counts):
    whole = [name for name, (compiled, total) in counts.items() if compiled == total]
    partly = [f"{name} ({compiled}/{total})" for name, (compiled, total) in counts.items() if 0 < compiled < total]
    never = [name for name, (compiled, _) in counts.items() if not compiled]
    rows = [("Every sample compiled", whole), ("Some samples compiled", partly), ("Run by PyTorch", never)]
    introduction = (
        f"PyTorch {torch.__version__.partition('+')[0]} has {sum(total for _, total in counts.values())} "
        f"float32 samples of {len(counts)} operators in its `op_db`. "
        "SOL gives PyTorch's answer for each, within 10⁻⁴ of the largest element, or of 0.1 if that is more. "
        "A sample counts as compiled if SOL's kernels do all of its work. "
        "`./dev run python tests/python/operator_samples.py` runs them all and writes this page."
    )
    lines = [
        "# Operators",
        "",
        textwrap.fill(introduction, 120),
        "",
        "| Outcome | Count | Operators |",
        "|---|---|---|",
    ]
    lines += [f"| {title} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |" for title, names in rows]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="samples of each operator")
    options = parser.parse_args()
    sol.config["verify"] = sol.config["autotuning"] = False
    dtype, counts, wrong = getattr(torch, options.dtype), {}, 0
    for name in options.names or sorted(OPERATORS):
        if dtype in OPERATORS[name].supported_dtypes("cpu"):
            with torch.no_grad():
                found = collections.Counter(outcomes(OPERATORS[name], dtype, options.most))
            if found:
                counts[name] = found["compiled"], found.total()
                wrong += found.total() - found["compiled"] - found["fallback"]
                print(name, json.dumps(found), flush=True)
    if not (wrong or options.names or options.most) and dtype == torch.float32:
        (ROOT / "docs/operators.md").write_text(table(counts))
    sys.exit(f"{wrong} wrong results" if wrong else 0)


if __name__ == "__main__":
    main()
