"""Files that are quantized already. Codes cover their whole range, at whose ends some instructions would saturate."""

import functools
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import sol
from harness import assert_close, full
from onnx_models import in_onnx_runtime, model_of, node

pytestmark = pytest.mark.slow

EMULATED = {"neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max"}
# By their flags in /proc/cpuinfo.
X86 = {"avx512_vnni": "avx512-vnni", "avx512bw": "avx512", "avx_vnni": "avx2-vnni", "avx2": "avx2", "sse4_2": "sse4"}
OF_THE_HOST = [name for flag, name in X86.items() if flag in Path("/proc/cpuinfo").read_text().split()]


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.choose(rng.integers(0, 3, shape), [limits.min, limits.max, anything]).astype(dtype)


def integer_operators(a, b):
    """Each of ONNX's, with activations of dtype `a` and weights of `b`."""
    rng = np.random.default_rng(0)
    weights = {"w": codes(rng, b, 70, 21), "f": codes(rng, b, 18, 6, 3, 3), "d": codes(rng, b, 6, 1, 3, 3)}
    weights |= {"za": a(3), "zb": b(2), "zf": codes(rng, b, 18), "bias": rng.integers(-9999, 9999, 18, "i4")}
    weights |= {"sa": np.float32(0.02), "sb": np.float32(0.003), "sf": rng.uniform(1e-3, 3e-3, 18).astype("f")}
    weights |= {"sy": np.float32(0.21), "zy": a(100)}
    nodes = [
        node("MatMulInteger", "x w za zb", "y0"),
        node("ConvInteger", "image f za zb", "y1", pads=[1, 1, 1, 1], strides=[2, 1]),
        node("ConvInteger", "image d za zb", "y2", pads=[1, 0, 1, 0], group=6),
        node("QLinearMatMul", "x sa za w sb zb sy zy", "y3"),
        node("QLinearConv", "image sa za f sf zf sy zy bias", "y4", pads=[1, 1, 1, 1]),
    ]
    inputs = {"x": codes(rng, a, 2, 9, 70), "image": codes(rng, a, 2, 6, 7, 8)}
    outputs = {f"y{i}": ("i4" if i < 3 else a, None) for i in range(len(nodes))}
    return model_of(nodes, {name: (a, x.shape) for name, x in inputs.items()}, outputs, weights), inputs


def assert_exact(a, b):
    model, inputs = integer_operators(a, b)
    fast = sol.optimize(model)
    for ours, theirs in zip(fast(*inputs.values()), ReferenceEvaluator(model).run(None, inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    return operators_of(fast)


def operators_of(fast):
    return {op for each in sol.explain(fast).networks for kernel in each.kernels for op in kernel.operators.split()}


@pytest.mark.parametrize(
    ("a", "b"), [(np.uint8, np.int8), (np.int8, np.uint8), full(np.uint8, np.uint8), full(np.int8, np.int8)]
)
def test_integer_results_equal_the_references(a, b):
    assert {"integer_matmul", "integer_conv"} <= assert_exact(a, b)


@pytest.mark.full
@pytest.mark.debian
@pytest.mark.parametrize("architecture", [*OF_THE_HOST, *EMULATED])
def test_each_instruction_set_gives_the_references_integers(architecture, tmp_path):
    model, inputs = integer_operators(np.uint8, np.int8)
    if architecture in EMULATED:
        sol.device.set("arm64", via=f"qemu-aarch64 -cpu {EMULATED[architecture]}")
        fast = sol.optimize(model)
    else:
        fast = sol.load(sol.deploy(model, path=tmp_path, device=f"x86:{architecture}"))
    for ours, theirs in zip(fast(*inputs.values()), ReferenceEvaluator(model).run(None, inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def float_network():
    """With a depthwise layer, a pool, a residual sum and a classifier."""
    rng = np.random.default_rng(0)
    shapes = {"f0": (16, 3, 3, 3), "f1": (16, 1, 3, 3), "f2": (16, 16, 1, 1), "b0": (16,), "w": (16, 40), "g": (10, 40)}
    weights = {name: rng.standard_normal(shape, "f") * 0.3 for name, shape in shapes.items()}
    nodes = [
        node("Conv", "x f0 b0", "c0", pads=[1] * 4),
        node("Relu", "c0", "r0"),
        node("MaxPool", "r0", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p f1", "c1", pads=[1] * 4, group=16),
        node("Conv", "c1 f2", "c2"),
        node("Add", "c2 p", "s"),
        node("GlobalAveragePool", "s", "a"),
        node("Flatten", "a", "v"),
        node("MatMul", "v w", "h"),
        node("Sigmoid", "h", "t"),
        node("Gemm", "t g", "y", transB=1),
    ]
    return model_of(nodes, {"x": ["n", 3, 12, 12]}, {"y": ["n", 10]}, weights)


def statically(form, activations, source, path):
    batches = iter([{"x": np.random.default_rng(seed).standard_normal((4, 3, 12, 12), "f")} for seed in range(4)])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(source, path, reader, form, per_channel=True, activation_type=activations)


FORMS, TYPES = quantization.QuantFormat, quantization.QuantType
QUANTIZERS = {
    "qdq": functools.partial(statically, FORMS.QDQ, TYPES.QInt8),
    "qdq-unsigned": functools.partial(statically, FORMS.QDQ, TYPES.QUInt8),
    "operators": functools.partial(statically, FORMS.QOperator, TYPES.QUInt8),
    "dynamic": quantization.quantize_dynamic,
}


@pytest.mark.parametrize("form", ["qdq", "operators", "dynamic", full("qdq-unsigned")])
def test_what_onnx_runtimes_quantizer_writes_runs_on_integers(form, both_settings, tmp_path):
    onnx.save(float_network(), source := tmp_path / "floats.onnx")
    QUANTIZERS[form](source, path := tmp_path / "quantized.onnx")
    x = np.random.default_rng(9).standard_normal((5, 3, 12, 12), "f")
    fast, theirs, exact = sol.optimize(path), in_onnx_runtime(path)(x), in_onnx_runtime(source)(x)
    assert np.linalg.norm(fast(x) - theirs) < 0.5 * np.linalg.norm(theirs - exact)
    assert {"integer_matmul", "integer_conv"} <= operators_of(fast)
    if form != "dynamic":
        kernels = sol.explain(fast).networks[0].kernels
        assert all(each.output.startswith("u8") for each in kernels if "conv" in each.operators)


def rounded_in_groups(x, group):
    parts = np.split(x, range(group, x.shape[1], group), 1)
    scales = [np.abs(part).max(1, keepdims=True) / 127 for part in parts]
    return np.hstack([(part / scale).round() * scale for part, scale in zip(parts, scales, strict=True)])


@pytest.mark.parametrize(
    ("depth", "group", "has_zeros", "level"),
    [(96, 32, True, 4), (70, 16, False, 0), full(128, 128, False, 4), full(40, 64, True, 4)],
)
def test_matmul_nbits_keeps_its_weights_packed(depth, group, has_zeros, level):
    rng, columns, groups = np.random.default_rng(0), 48, -(-depth // group)
    weights = {
        "b": codes(rng, np.uint8, columns, groups, group // 2),
        "s": rng.uniform(-1, 1, columns * groups).astype("f"),
    }
    if has_zeros:
        weights["z"] = codes(rng, np.uint8, columns * -(-groups // 2))

    def model_at(level):
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": group, "accuracy_level": level}
        product = node("MatMulNBits", " ".join(["x", *weights]), "y", domain="com.microsoft", **sizes)
        return model_of([product], {"x": ["n", depth]}, {"y": None}, weights)

    fast, exact = sol.optimize(model_at(level)), in_onnx_runtime(model_at(1))
    for rows in (1, 3, 50):
        x = rng.standard_normal((rows, depth), "f")
        assert_close(fast(x), exact(rounded_in_groups(x, group) if level == 4 else x), 1e-5)
    assert 0 < sol.explain(fast).networks[-1].prepacked_bytes < 0.35 * 4 * columns * groups * group
    assert ("grouped_matmul" in operators_of(fast)) == (level == 4)


@pytest.mark.parametrize("symmetric", [False, full(True)])
def test_an_embedding_in_blocks(symmetric):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    table, tokens = np.random.default_rng(0).standard_normal((20, 80), "f"), np.array([[3, 19, 0]])
    floats = model_of(
        [node("Gather", "w i", "y", name="table")], {"i": ("i8", [1, 3])}, {"y": [1, 3, 80]}, {"w": table}, opset=21
    )
    floats.ir_version = 10
    quantizer = MatMulNBitsQuantizer(floats, block_size=32, is_symmetric=symmetric, op_types_to_quantize=("Gather",))
    quantizer.process()
    model = quantizer.model.model
    assert [each.op_type for each in model.graph.node] == ["GatherBlockQuantized"]
    assert_close(sol.optimize(model)(tokens), in_onnx_runtime(model)(tokens), 1e-6)


@pytest.mark.full
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm(per_channel, both_settings, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((2, 64, 12), "f") / 4, "r": rng.standard_normal((2, 64, 16), "f") / 4}
    layer = node("LSTM", "x w r", "y", hidden_size=16, direction="bidirectional", name="lstm")
    onnx.save(model_of([layer], {"x": [5, 3, 12]}, {"y": [5, 2, 3, 16]}, weights), source := tmp_path / "floats.onnx")
    quantization.quantize_dynamic(source, path := tmp_path / "quantized.onnx", per_channel=per_channel)
    assert [each.op_type for each in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    x = rng.standard_normal((5, 3, 12), "f")
    assert_close(sol.optimize(path)(x), in_onnx_runtime(path)(x), 0.02)  # That rounds the inputs too.


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_one_line_quantizes_a_float_file(precision, both_settings):
    model, x = float_network(), np.random.default_rng(9).standard_normal((16, 3, 12, 12), "f")
    fast, exact = sol.optimize(model), in_onnx_runtime(model)(x)
    sol.config["precision"] = precision
    for batches in (None, [x[:8], x[8:]]):
        if batches:
            sol.calibrate(fast, batches)
        error = np.linalg.norm(fast(x) - exact) / np.linalg.norm(exact)
        (report,) = sol.explain(fast).quantization
        assert 1e-4 < error < (0.03 if precision == "int8" else 0.2)
        assert report.errors == pytest.approx([error], rel=1e-2)
        assert {layer.name for layer in report.layers} == {"f0", "f1", "f2", "w", "g"}
        assert any("static" in layer.inputs for layer in report.layers) == bool(batches)
