"""Single ONNX operators against ONNX Runtime, in the forms and at the sizes that the node tests leave out."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import sol
from harness import assert_close, counting, requests
from onnx_models import graph_of, in_onnx_runtime, model_of, node

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def in_reference(model):
    """For the operators that ONNX Runtime lacks."""
    names = [port.name for port in model.graph.input]
    return lambda *inputs: ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))[0]


def one_node(op, inputs, *constants, outputs=1, opset=19, **attributes):
    """The constants follow the inputs, and None is an omitted one. The outputs' types are left to inference."""
    weights = {f"c{i}": x for i, x in enumerate(constants) if x is not None}
    operands = [*inputs, *(f"c{i}" if x is not None else "" for i, x in enumerate(constants))]
    results = [f"y{i}" for i in range(outputs)]
    model = model_of([helper.make_node(op, operands, results, **attributes)], inputs, {}, weights, opset=opset)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


def assert_agrees(model, *calls, share=1e-5, peer=in_onnx_runtime):
    """Only the first call may compile. Returns the compiled model."""
    ours, theirs = sol.optimize(model), peer(model)
    assert_close(ours(*calls[0]), theirs(*calls[0]), share)
    with counting() as added:
        for inputs in calls[1:]:
            assert_close(ours(*inputs), theirs(*inputs), share)
    assert requests(added) == 0
    return ours


@pytest.mark.parametrize("length", [12, 16, 20, 400])
def test_a_negative_mean_has_the_phase_that_onnx_runtime_gives_it(length):
    model, x = one_node("STFT", {"x": [1, None]}, np.array(length), None, np.array(length)), normal(1, 2000) / 9 - 1
    ours, theirs = (run(model)(x)[0, :, 0, 1] for run in (sol.optimize, in_onnx_runtime))
    assert np.array_equal(ours > 0, theirs > 0)


def boxes_and_scores(samples, classes, count):
    """Whole coordinates make the areas exact. Some boxes are flipped or empty, and many scores are equal."""
    corners = RANDOM.integers(0, 200, (samples, count, 2))
    boxes = np.concatenate([corners, corners + RANDOM.integers(-8, 40, corners.shape)], -1)
    return boxes.astype("f"), (RANDOM.integers(0, 500, (samples, classes, count)) / 500).astype("f")


def test_suppression_of_one_class_without_limits():
    weights = {"most": [2**63 - 1], "overlap": np.float32([0.5])}
    nodes = [node("NonMaxSuppression", "boxes scores most overlap", "y")]
    model = model_of(nodes, {"boxes": [1, "n", 4], "scores": [1, 1, "n"]}, {"y": ("int64", None)}, weights)
    fast = assert_agrees(model, *(boxes_and_scores(1, 1, count) for count in (50, 1, 127, 128, 129, 256, 5000)))
    assert_close(fast(*boxes_and_scores(1, 1, 0)), np.zeros((0, 3), np.int64))
    # Each box of a chain suppresses only the next, so a tile takes the most rounds to settle.
    chain = np.float32([[[0, i, 1, i + 4] for i in range(300)]])
    assert fast(chain, -chain[:, None, :, 1])[:, 2].tolist() == list(range(0, 300, 2))


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_many_classes_with_limits_as_inputs(centred):
    inputs = {"boxes": ["b", "n", 4], "scores": ["b", "c", "n"], "most": ("int64", []), "overlap": [], "lowest": [1]}
    nodes = [node("NonMaxSuppression", " ".join(inputs), "y", center_point_box=centred)]
    model = model_of(nodes, inputs, {"y": ("int64", None)})

    def call(sizes, most, overlap, lowest):
        return *boxes_and_scores(*sizes), np.array(most), np.array(overlap, "f"), np.float32([lowest])

    fast = assert_agrees(
        model,
        call((2, 3, 40), 5, 0.3, 0.2),
        call((1, 80, 300), 100, 0.5, 0.99),
        call((3, 2, 900), 200, 0.1, 0.1),
        call((2, 2, 128), 1000, 1, -1),
        call((2, 5, 700), 1, 0, 0.5),
    )
    for nothing in (call((2, 3, 40), 0, 0.5, 0), call((2, 3, 40), -1, 0.5, 0), call((2, 3, 40), 5, 0.5, 2)):
        assert fast(*nothing).shape == (0, 3)
    with pytest.raises(sol.Error, match="out of range"):
        fast(*call((2, 3, 40), 5, 1.5, 0))


@pytest.mark.parametrize(
    "opset, attributes",
    [
        (11, {"sampling_ratio": 2}),
        (16, {}),
        (16, {"mode": "max"}),
        (16, {"mode": "max", "sampling_ratio": 1, "coordinate_transformation_mode": "output_half_pixel"}),
        (16, {"sampling_ratio": 5}),
    ],
)
def test_roi_align(opset, attributes):
    nodes = [node("RoiAlign", "x rois samples", "y", output_height=3, output_width=4, spatial_scale=0.5, **attributes)]
    inputs = {"x": ["b", 19, "h", "w"], "rois": ["n", 4], "samples": ("int64", ["n"])}

    def call(count, height, width):
        corners = RANDOM.uniform(-8, 2 * width, (count, 2))
        rois = np.concatenate([corners, corners + RANDOM.uniform(0, 40, corners.shape)], 1).astype("f")
        return normal(2, 19, height, width), rois, RANDOM.integers(0, 2, count)

    model = model_of(nodes, inputs, {"y": None}, opset=opset)
    fast = assert_agrees(model, call(9, 20, 24), call(1, 12, 7), call(60, 30, 31))
    assert fast(*call(0, 5, 6)).shape == (0, 19, 3, 4)
    with pytest.raises(sol.Error, match="out of range"):
        fast(*call(2, 5, 6)[:2], np.array([0, 2]))


CEILING = {"kernel_shape": [3], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
SIGNALS = [(2, 3, 10), (1, 3, 13), (3, 3, 24)]


@pytest.mark.parametrize(
    "op, constants, attributes, shapes",
    [
        ("STFT", [4, normal(8)], {}, [(2, 32), (1, 57)]),
        ("DFT", [9, 1], {"opset": 20, "inverse": 1, "onesided": 1}, [(2, 5, 2), (3, 5, 2)]),
        ("MaxPool", [], CEILING, SIGNALS),
        ("AveragePool", [], CEILING | {"count_include_pad": 1}, SIGNALS),
        ("AveragePool", [], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_LOWER"}, SIGNALS),
        ("LpPool", [], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_UPPER"}, SIGNALS),
        ("Conv", [normal(2, 3, 1)], {"strides": [4], "auto_pad": "SAME_UPPER"}, SIGNALS),
        ("Conv", [normal(2, 3, 2)], {"auto_pad": ""}, SIGNALS),
        ("ConvTranspose", [normal(3, 2, 1)], {"strides": [3], "auto_pad": "SAME_UPPER"}, SIGNALS),
        ("ReduceMean", [[1]], {}, [(2, 0), (3, 0)]),
        ("Compress", [[True, False, True, True, True]], {"axis": 0}, [(3, 2), (4, 2), (7, 2)]),
        ("NonZero", [], {}, [()]),
        ("Det", [], {}, [(2, 3, 3), (1, 1, 1), (5, 12, 12)]),
        ("Binarizer", [], {"domain": "ai.onnx.ml", "threshold": 0.5}, [(2, 3), (4, 5)]),
        ("ArrayFeatureExtractor", [[[2], [0]]], {"domain": "ai.onnx.ml"}, [(3,), (7,)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_form_means_what_it_does_in_onnx_runtime(op, constants, attributes, shapes):
    sizes = [column[0] if len(set(column)) == 1 else f"n{i}" for i, column in enumerate(zip(*shapes, strict=True))]
    model = one_node(op, {"x": sizes}, *constants, **attributes)
    assert_agrees(model, *([normal(*shape)] for shape in shapes))


def test_gemm_takes_a_vector_and_an_old_one_hot_takes_negative_indices():
    assert_agrees(one_node("Gemm", {"x": None}, normal(3, 4)), [normal(3)])
    model = one_node("OneHot", {"x": ("int64", ["n"])}, 3, np.float32([0, 1]), opset=9)
    assert_agrees(model, [np.arange(-4, 4)], [np.array([-1])])


def test_the_determinant_swaps_rows_and_is_zero_for_a_singular_matrix():
    matrices = np.float32([[[0, 2, 0], [3, 0, 0], [0, 0, 1]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]], np.ones((3, 3))])
    assert sol.optimize(one_node("Det", {"x": [3, 3, 3]}))(matrices).tolist() == [-6, 0, 0]


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_along_an_axis(is_sorted):
    model = one_node("Unique", {"x": ["a", "n", 2]}, outputs=4, axis=1, sorted=is_sorted)
    assert_agrees(model, *([RANDOM.integers(-1, 2, (a, n, 2)).astype("f")] for a, n in [(2, 40), (1, 1), (3, 900)]))


def test_mel_weights():
    for filters, length, rate, low, high in [(80, 400, 16000, 0, 8000), (13, 65, 44100, 300, 9000)]:
        model = one_node("MelWeightMatrix", {"n": ("int64", [])}, length, rate, np.float32(low), np.float32(high))
        assert_agrees(model, [np.array(filters)])


def test_a_deformable_convolution_with_groups_and_a_mask():
    inputs = {"x": ["b", 6, "h", "w"], "k": [4, 3, 3, 2], "offsets": ["b", 36, "p", "q"], "bias": [4]}
    attributes = {"group": 2, "offset_group": 3, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 2]}
    model = one_node("DeformConv", inputs | {"mask": ["b", 18, "p", "q"]}, **attributes)

    def call(b, h, w):
        places = (h + 1) // 2, w
        return normal(b, 6, h, w), normal(4, 3, 3, 2), 2 * normal(b, 36, *places), normal(4), normal(b, 18, *places)

    assert_agrees(model, call(2, 9, 7), call(1, 4, 12), call(3, 16, 5))


def loop_of(steps, limit, start="x", state=None):
    """The steps make `on` and `next` of `go` and `v`."""
    truth = ("?", [])
    body = graph_of(steps, {"i": ("int64", []), "go": truth, "v": [3]}, {"on": truth, "next": [3]})
    if state:
        for port in (body.input[2], body.output[1]):
            port.type.CopyFrom(state)
    return helper.make_node("Loop", [limit, "", start], ["last"], body=body)


@pytest.mark.parametrize("limit", ["n", ""])
def test_a_loop_without_a_condition_heeds_that_of_its_body(limit):
    steps = [node("Add", "v v", "next"), node("ReduceMax", "next", "top", keepdims=0), node("Less", "top bound", "on")]
    model = model_of([loop_of(steps, limit)], {"x": [3]}, {"last": None}, {"n": 6, "bound": np.float32(20)})
    assert_agrees(model, *([np.float32([0, -1, top])] for top in (3, 0.01, 50)))


@pytest.mark.parametrize("condition", ["go", "yes"])
def test_a_counted_loop_stays_one_plan(condition):
    """Only a scan can stack rows in a plan."""
    loop = loop_of([node("Add", "v v", "next"), node("Identity", condition, "on"), node("Neg", "v", "row")], "n")
    loop.attribute[0].g.output.append(helper.make_tensor_value_info("row", TensorProto.FLOAT, [3]))
    loop.output.append("rows")
    with counting() as added:
        assert_agrees(model_of([loop], {"x": [3]}, {"last": None, "rows": None}, {"n": 6, "yes": True}), [normal(3)])
    assert requests(added) == 1


def test_a_loop_that_cannot_end_is_refused():
    loop = loop_of([node("Neg", "v", "next"), node("Identity", "go", "on")], "")
    with pytest.raises(sol.Error, match="never ends"):
        sol.optimize(model_of([loop], {"x": [3]}, {"last": None}))


VECTOR = helper.make_tensor_type_proto(TensorProto.FLOAT, [3])
MAYBE = helper.make_optional_type_proto(VECTOR)


def branches(then, otherwise, kind=VECTOR):
    """Each branch is a list of nodes, and yields the last one's output."""
    graphs = [
        helper.make_graph(nodes, "branch", [], [helper.make_value_info(nodes[-1].output[0], kind)])
        for nodes in (then, otherwise)
    ]
    return dict(zip(["then_branch", "else_branch"], graphs, strict=True))


def content_or(optional, fallback, result):
    taken = branches([node("OptionalGetElement", optional, f"{result}_a")], [node("Neg", fallback, f"{result}_b")])
    return [node("OptionalHasElement", optional, f"{result}_has"), node("If", f"{result}_has", result, **taken)]


def test_optionals_pass_through_branches_and_loops():
    chosen = branches([node("Optional", "x", "some")], [node("Optional", "", "none", type=VECTOR)], MAYBE)
    steps = [*content_or("v", "x", "held"), node("Add", "held held", "sum"), node("Optional", "sum", "next")]
    nodes = [
        node("If", "flag", "maybe", **chosen),
        *content_or("maybe", "x", "y"),
        loop_of([*steps, node("Identity", "go", "on")], "n", "maybe", MAYBE),
        node("OptionalGetElement", "last", "z"),
    ]
    model = model_of(nodes, {"x": [3], "flag": ("?", [])}, {"y": None, "z": None}, {"n": 3}, opset=18)
    ours, theirs, x = sol.optimize(model), in_onnx_runtime(model), normal(3)
    for flag in map(np.array, (True, False)):
        assert_close(ours(x, flag), theirs(x, flag))


def test_optionals_of_known_content_leave_one_plan():
    made = [node("Optional", "x", "some"), node("Optional", "", "none", type=VECTOR)]
    nodes = [*made, *content_or("some", "x", "y"), *content_or("none", "y", "z")]
    with counting() as added:
        assert_agrees(model_of(nodes, {"x": [3]}, {"y": None, "z": None}, opset=18), [normal(3)])
    assert requests(added) == 1
    with pytest.raises(sol.Error, match='"y"'):
        sol.optimize(model_of([*made, node("OptionalGetElement", "none", "y")], {"x": [3]}, {"y": None}))(normal(3))


def test_random_draws_have_their_distributions():
    chances = np.float32([0, 0.1, 0.6, 0.3, 0])
    drawn = sol.optimize(one_node("Bernoulli", {"p": ["n", 5]}))(np.tile(chances, (20000, 1)))
    np.testing.assert_allclose(drawn.mean(0), chances, rtol=0.15)
    with np.errstate(divide="ignore"):
        logits = np.log([chances, chances[::-1]]) + 90
    drawn = sol.optimize(one_node("Multinomial", {"x": ["n", 5]}, sample_size=20000))(logits)
    assert (drawn.dtype, drawn.shape) == (np.int32, (2, 20000))
    np.testing.assert_allclose([np.bincount(row, minlength=5) / 20000 for row in drawn], [chances, chances[::-1]], 0.15)


def test_dropout_trains_when_its_input_says_so():
    fast = sol.optimize(one_node("Dropout", {"x": ["n"], "ratio": [], "trains": ("?", [])}, outputs=2))
    x = normal(20000)
    y, mask = fast(x, 0.25, True)
    assert_close(y, x * mask / np.float32(0.75))
    assert 0.73 < mask.mean() < 0.77 and (mask != fast(x, 0.25, True)[1]).any()
    assert_close(fast(x, 0.25, False), (x, np.ones(x.shape, bool)), 0)


def test_opsets_below_7():
    nodes = [node("Relu", "x", "h", consumed_inputs=[0]), node("Add", "h b", "y", broadcast=1, axis=1)]
    x, b = normal(2, 3, 3), normal(3)
    fast = sol.optimize(model_of(nodes, {"x": ["n", 3, 3]}, {"y": None}, {"b": b}, opset=5))
    assert_close(fast(x), np.maximum(x, 0) + b[:, None])
    for op, constants in [("PRelu", [b]), ("Dropout", [])]:
        with pytest.raises(sol.Error, match=f"it has opset 6, and SOL reads {op} .* from 7 on"):
            sol.optimize(one_node(op, {"x": [2, 3, 3]}, *constants, opset=6))


@pytest.mark.parametrize("rounding, saturate", [("up", 1), ("down", 1), ("nearest", 0)])
def test_casts_to_powers_of_two(rounding, saturate):
    there = node("Cast", "x", "h", to=TensorProto.FLOAT8E8M0, round_mode=rounding, saturate=saturate)
    model = model_of([there, node("Cast", "h", "y", to=TensorProto.FLOAT)], {"x": ["n"]}, {"y": None}, opset=24)
    x = np.float32([np.nan, *np.outer([1, 1.25, 1.5, 1.75], 2.0 ** np.array([-127, -126, -3, 0, 127])).ravel()])
    np.testing.assert_array_equal(sol.optimize(model)(x), in_reference(model)(x))


def test_a_scale_that_is_a_power_of_two():
    nodes = [node("DequantizeLinear", "x scale", "y", output_dtype=TensorProto.FLOAT)]
    model = model_of(nodes, {"x": ("int8", ["n", 2])}, {"y": None}, opset=24)
    model.graph.initializer.append(helper.make_tensor("scale", TensorProto.FLOAT8E8M0, [2], bytes([125, 130]), True))
    assert sol.optimize(model)(np.int8([[4, -3]])).tolist() == [[1, -24]]


@pytest.mark.parametrize("grouping, words", [({"bits": 3}, "uint32"), ({"radix": 7, "group_size": 22}, "uint8")])
def test_packing_and_unpacking(grouping, words):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(words))
    model = one_node("Pack", {"x": ("uint8", ["n", 3])}, opset=29, axis=0, output_type=kind, **grouping)
    calls = [[RANDOM.integers(0, 7, (n, 3), np.uint8)] for n in (45, 1, 100)]
    pack = assert_agrees(model, *calls, peer=in_reference)
    unpack = sol.optimize(one_node("Unpack", {"x": (words, ["n", 3])}, 100, opset=29, axis=0, **grouping))
    assert_close(unpack(pack(*calls[2])), calls[2][0])
    with pytest.raises(sol.Error, match="does not fit its count"):
        unpack(pack(*calls[0]))


@pytest.mark.parametrize(
    "name, size",
    {
        **{"q4_0": 144, "q4_1": 160, "q5_0": 176, "q5_1": 192, "q8_0": 272, "iq4_nl": 144, "iq4_xs": 136},
        **{"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "mxfp4": 136},
    }.items(),
)
def test_gguf_blocks(name, size):
    """`size` is the bytes of 256 elements. Random bytes give scales of every magnitude, infinite ones included."""
    model = one_node("DequantizePacked", {"x": ("uint8", [8 * size])}, opset=29, format=f"gguf:{name}", shape=[4, 512])
    x = RANDOM.integers(0, 256, 8 * size, np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(sol.optimize(model)(x), in_reference(model)(x), rtol=1e-6)
