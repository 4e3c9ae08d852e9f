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
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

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


def without_ties(sample, leaves):
    """PyTorch does not say which of equal elements topk picks, so its indices count by what they point at."""
    values, indices, *rest = leaves
    axis = sample.args[1] if len(sample.args) > 1 else -1
    assert values.dim() == 0 or indices.sort(axis).values.diff(dim=axis).all()
    return [values, sample.input.gather(axis, indices), *rest]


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


def samples_of(op, dtype, most):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    if most is None or len(samples) <= most:
        return samples
    return [samples[(2 * i + 1) * len(samples) // (2 * most)] for i in range(most)]


def outcome(op, dtype, fast, sample):
    """Is "compiled", "fallback", the text of what went wrong, or None if both PyTorch and SOL refuse the sample."""

    def attempt(model):
        try:
            return run(model, sample)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            return error

    # The wrapper that reseeds around an operator would keep it from being recorded. Both runs are seeded anyway.
    unseeded = mock.patch.object(invocations, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with unseeded, warnings.catch_warnings(), counting() as added:
        warnings.simplefilter("ignore")
        theirs, ours = attempt(as_model(op)), attempt(fast)
    try:
        if isinstance(theirs, Exception) or isinstance(ours, Exception):
            assert type(ours) is type(theirs), f"PyTorch gave {theirs!r:.150}, and SOL {ours!r:.150}"
            return None
        if op.name == "topk":
            ours, theirs = without_ties(sample, ours), without_ties(sample, theirs)
        compare(op, ours, theirs, dtype)
    except (AssertionError, ValueError) as error:
        return f"{sample.summary()}: {error!r}"
    return "fallback" if added["eager_calls"] or added["fallback_ops"] else "compiled"


def outcomes(op, dtype, most=None):
    """For each sample, or for `most` spread over them."""
    found = (outcome(op, dtype, sol.optimize(as_model(op)), sample) for sample in samples_of(op, dtype, most))
    return filter(None, found)


def resized(op, sample, old, new):
    """Every dimension of one size gets another."""

    def resize(tensor):
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided:
            return tensor
        for axis in (axis for axis, size in enumerate(tensor.shape) if size == old):
            tensor = tensor.index_select(axis, torch.arange(new) * old // new)
        if not tensor.is_floating_point() or op.name in ("bucketize", "searchsorted"):  # These need sorted inputs.
            return tensor
        return tensor * (1 - torch.rand_like(tensor) / 8) + torch.rand_like(tensor) / 1000

    return SampleInput(
        *tree_map(resize, (sample.input,)), args=tree_map(resize, sample.args), kwargs=tree_map(resize, sample.kwargs)
    )


def outcomes_at_other_sizes(op, dtype, most=None):
    """A plan with every dimension variable must either refuse other sizes, or be right for them."""
    if op.name == "nn.functional.embedding_bag":  # PyTorch itself crashes on offsets that do not fit the indices.
        return
    for sample in samples_of(op, dtype, most):
        fast = sol.optimize(as_model(op), vdims=[True] * 16)
        if outcome(op, dtype, fast, sample) == "compiled":
            tensors = filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs)))
            for old in sorted({size for tensor in tensors for size in tensor.shape} - {0})[:4]:
                others = (resized(op, sample, old, new) for new in (old + 1, 1, 2 * old + 17, old - 1))
                yield from filter(None, (outcome(op, dtype, fast, other) for other in others))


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
    parser.add_argument("--resize", action="store_true", help="run each plan at other sizes")
    options = parser.parse_args()
    sol.config["verify"] = sol.config["autotuning"] = False
    dtype, counts, wrong = getattr(torch, options.dtype), {}, 0
    for name in options.names or sorted(OPERATORS):
        if dtype in OPERATORS[name].supported_dtypes("cpu"):
            with torch.no_grad():
                found = collections.Counter(
                    (outcomes_at_other_sizes if options.resize else outcomes)(OPERATORS[name], dtype, options.most)
                )
            if found:
                counts[name] = found["compiled"], found.total()
                wrong += found.total() - found["compiled"] - found["fallback"]
                print(name, json.dumps(found), flush=True)
    if not (wrong or options.names or options.most or options.resize) and dtype == torch.float32:
        (ROOT / "docs/operators.md").write_text(table(counts))
    sys.exit(f"{wrong} wrong results" if wrong else 0)


if __name__ == "__main__":
    main()
