"""Runs PyTorch's own operator samples through SOL. As a script, it runs them all and writes docs/operators.md."""

import argparse
import collections
import contextlib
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
from gradient_samples import distinct_like, in_float64, run_with_gradients
from harness import IS_NEWEST_PYTORCH, ROOT, counting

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
        elif getattr(op, "has_nondeterministic_output", False) or "empty" in op.name:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
        elif b.is_floating_point() and b.layout == torch.strided and b.numel():
            share = max(SHARES.get(b.dtype, 0), SHARES.get(dtype, 0))
            largest = max(float(b.double().nan_to_num(0, 0, 0).abs().max()), 0.1)
            torch.testing.assert_close(a, b, rtol=0, atol=share * largest, equal_nan=True)
        else:
            torch.testing.assert_close(a, b, equal_nan=True)


def samples_of(op, dtype, most, requires_grad=False):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    if most is None or len(samples) <= most:
        return samples
    return [samples[(2 * i + 1) * len(samples) // (2 * most)] for i in range(most)]


@contextlib.contextmanager
def pytorchs_random_numbers():
    """SOL's own generator draws other numbers than PyTorch's, so its results could not be compared."""
    before, sol.config["framework_rng"] = sol.config["framework_rng"], True
    # The wrapper that reseeds around an operator would keep it from being recorded. Both runs are seeded anyway.
    try:
        with mock.patch.object(invocations, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
            yield
    finally:
        sol.config["framework_rng"] = before


def compare_gradients(op, sample, ours, theirs, dtype):
    """Where terms cancel, PyTorch's own rounding can exceed the tolerance. Its answer in float64 then decides."""
    try:
        compare(op, ours, theirs, dtype)
    except AssertionError:
        with pytorchs_random_numbers():
            exact = run_with_gradients(as_model(op), in_float64(sample, dtype))
        for a, b, c in zip(ours, theirs, exact, strict=True):
            try:
                compare(op, [a], [b], dtype)
            except AssertionError:
                compare(op, [a], [c.to(b.dtype) if torch.is_tensor(b) else b], dtype)


def outcome(op, dtype, fast, sample, run=run):
    """Is "compiled", "fallback", the text of what went wrong, or None if both PyTorch and SOL refuse the sample."""

    def attempt(model):
        try:
            return run(model, sample)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            return error

    with pytorchs_random_numbers(), warnings.catch_warnings(), counting() as added:
        warnings.simplefilter("ignore")
        theirs, ours = attempt(as_model(op)), attempt(fast)
    try:
        if isinstance(theirs, Exception) or isinstance(ours, Exception):
            assert type(ours) is type(theirs), f"PyTorch gave {theirs!r:.150}, and SOL {ours!r:.150}"
            return None
        if run is run_with_gradients:
            compare_gradients(op, sample, ours, theirs, dtype)
        elif op.name == "topk":
            compare(op, without_ties(sample, ours), without_ties(sample, theirs), dtype)
        else:
            compare(op, ours, theirs, dtype)
    except (AssertionError, ValueError, RuntimeError) as error:
        return f"{sample.summary()}: {error!r}"
    return "fallback" if added["eager_calls"] or added["fallback_ops"] else "compiled"


def outcomes(op, dtype, most=None):
    """For each sample, or for `most` spread over them."""
    found = (outcome(op, dtype, sol.optimize(as_model(op)), sample) for sample in samples_of(op, dtype, most))
    return filter(None, found)


def gradient_outcomes(op, dtype, most=None):
    """As outcomes(), with the gradient of every argument that can have one."""
    if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
        for sample in samples_of(op, dtype, most, requires_grad=True):
            if op.name in ("msort", "sort", "topk") and dtype == torch.bfloat16:
                sample.input = distinct_like(sample.input)
            yield from filter(None, [outcome(op, dtype, sol.optimize(as_model(op)), sample, run_with_gradients)])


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


def table(title, introduction, counts, unit):
    whole = [name for name, (compiled, total) in counts.items() if compiled == total]
    partly = [f"{name} ({compiled}/{total})" for name, (compiled, total) in counts.items() if 0 < compiled < total]
    never = [name for name, (compiled, _) in counts.items() if not compiled]
    rows = [(f"Every {unit} compiled", whole), (f"Some {unit}s compiled", partly), ("Run by PyTorch", never)]
    lines = [title, "", textwrap.fill(introduction, 120), "", "| Outcome | Count | Operators |", "|---|---|---|"]
    lines += [f"| {title} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |" for title, names in rows]
    return "\n".join(lines) + "\n"


def write_page(counts, gradients):
    """Each mode writes its own part of the page."""
    page, heading = ROOT / "docs/operators.md", "## Gradients"
    forward, found, backward = page.read_text().partition("\n" + heading)
    backward = found + backward
    samples = f"{sum(total for _, total in counts.values())} float32 samples of {len(counts)} operators"
    if gradients:
        introduction = (
            f"{samples} can be differentiated. For each, with random cotangents, SOL gives PyTorch's results and "
            "gradients within the same tolerance, and leaves the same gradients `None`. "
            "Where PyTorch's own rounding is past that tolerance, its answer in float64 counts. "
            "`./dev run python tests/support/operator_samples.py --gradients` runs them all and writes this section."
        )
        backward = "\n" + table(heading, introduction, counts, "gradient")
    else:
        introduction = (
            f"PyTorch {torch.__version__.partition('+')[0]} has {samples} in its `op_db`. "
            "SOL gives PyTorch's answer for each, within 10⁻⁴ of the largest element, or of 0.1 if that is more. "
            "A sample counts as compiled if SOL's kernels do all of its work. "
            "The samples run with `framework_rng` on, which leaves random numbers to PyTorch. "
            "`./dev run python tests/support/operator_samples.py` runs them all and writes this section."
        )
        forward = table("# Operators", introduction, counts, "sample")
    page.write_text(forward + backward)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="samples of each operator")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--resize", action="store_true", help="run each plan at other sizes")
    modes.add_argument("--gradients", action="store_true", help="compare gradients too")
    options = parser.parse_args()
    sol.config["verify"] = sol.config["autotuning"] = False
    dtype, counts, wrong = getattr(torch, options.dtype), {}, 0
    mode = gradient_outcomes if options.gradients else outcomes_at_other_sizes if options.resize else outcomes
    for name in options.names or sorted(OPERATORS):
        if dtype in OPERATORS[name].supported_dtypes("cpu"):
            with torch.no_grad():
                found = collections.Counter(mode(OPERATORS[name], dtype, options.most))
            if found:
                counts[name] = found["compiled"], found.total()
                wrong += found.total() - found["compiled"] - found["fallback"]
                print(name, json.dumps(found), flush=True)
    if not (wrong or options.names or options.most or options.resize) and dtype == torch.float32 and IS_NEWEST_PYTORCH:
        write_page(counts, options.gradients)
    sys.exit(f"{wrong} wrong results" if wrong else 0)


if __name__ == "__main__":
    main()
