"""Runs the node tests of the installed onnx package. As a program, it writes the table in docs/onnx-operators.md."""

import functools
import re
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import sol

TABLE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
NOT_NUMERIC = (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED)
# What these store has more rounding error than their tolerance allows. So they are held, with that tolerance, to what
# ONNX's reference gives in float64 for the case that is named.
ROUNDED = {
    "test_attention_4d_causal_fp16_expanded": "test_attention_4d_causal_fp16",
    "test_dft_inverse": "test_dft_inverse",
    "test_dft_inverse_opset19": "test_dft_inverse_opset19",
}


def is_numeric(case):
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.tensor_type.elem_type not in NOT_NUMERIC for port in ports)


@functools.cache
def numeric_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(filter(is_numeric, load_model_tests(kind="node")), key=lambda case: case.name)


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def compare(case, ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if case.name.startswith("test_bernoulli"):  # It stores NumPy's draws, which the standard does not prescribe.
        assert set(ours.ravel().tolist()) <= {0, 1}
    elif theirs.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
    else:
        rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol  # As ONNX's own runner has it.
        np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol, case.atol)


def expected(case, inputs, outputs):
    if case.name not in ROUNDED:
        return list(map(array_of, outputs))
    [model] = [each.model for each in numeric_cases() if each.name == ROUNDED[case.name]]
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in map(array_of, inputs)]
    exact = ReferenceEvaluator(model).run(None, {port.name: x for port, x in zip(model.graph.input, wide, strict=True)})
    return [x.astype(array_of(stored).dtype) for x, stored in zip(exact, outputs, strict=True)]


def with_own_draws(case, inputs, outputs, results):
    """A Dropout that trains stores NumPy's draws too. This gives its outputs for the elements that SOL has kept."""
    if not case.name.startswith("test_training_dropout") or "zero_ratio" in case.name:
        return outputs
    x, ratio, _ = map(array_of, inputs)
    kept = results[0] != 0
    assert not kept.all()
    return [np.where(kept, x / (1 - ratio), 0).astype(x.dtype), kept][: len(outputs)]


def refusal_of(case):
    """None if it passes. A wrong result raises."""
    try:
        model = sol.optimize(case.model)
        for inputs, outputs in case.data_sets:
            results = model(*map(array_of, inputs))
            results = results if isinstance(results, tuple) else [results]
            wanted = expected(case, inputs, with_own_draws(case, inputs, outputs, results))
            for ours, theirs in zip(results, wanted, strict=True):
                compare(case, ours, theirs)
    except sol.Error as error:
        return str(error)
    return None


def table(refusals):
    """From each case's refusal, by its name. A case that is written out in other operators counts for none."""
    rows = defaultdict(list)
    for case in numeric_cases():
        operators = {node.op_type for node in case.model.graph.node} - {"Constant"} or {"Constant"}
        rows[operators.pop() if len(operators) == 1 and "expanded" not in case.name else "Several together"].append(
            case.name
        )
    passed = sum(refusal is None for refusal in refusals.values())
    lines = [
        "# ONNX operators",
        "",
        f"Of the {len(refusals)} node tests on numeric tensors in onnx {onnx.__version__}, {passed} pass"
        f" ({passed / len(refusals):.1%}). SOL refuses the others by name.",
        f"{len(ROUNDED)} of them store more rounding error than they allow, and are compared with ONNX's reference in"
        " float64.",
        "Those of Bernoulli store random draws, so only their types, shapes and ranges are compared.",
        "Those of Dropout in training mode do too, and are compared for the elements that SOL has drawn.",
        "`./dev run python tests/support/onnx_nodes.py` writes this page.",
        "",
        "## All tests pass",
        "",
    ]
    counts = {name: (sum(refusals[case] is None for case in cases), len(cases)) for name, cases in sorted(rows.items())}
    lines += textwrap.wrap(", ".join(f"{name}\xa0({good})" for name, (good, n) in counts.items() if good == n), 120)
    lines += ["", "## Some are refused", "", "| Operator | Pass | Why not |", "|---|---|---|"]
    for name, (good, count) in counts.items():
        reasons = {re.sub(r' ?\(?"[^"]*"\)?(?=[:;]|$)', "", refusals[case]) for case in rows[name] if refusals[case]}
        lines += [f"| {name} | {good} of {count} | {'; '.join(sorted(reasons))} |"] * (good < count)
    return "\n".join(lines).replace("\xa0", " ") + "\n"


if __name__ == "__main__":
    sol.config["autotuning"], sol.config["strict"] = False, True
    TABLE.write_text(table({case.name: refusal_of(case) for case in numeric_cases()}))
