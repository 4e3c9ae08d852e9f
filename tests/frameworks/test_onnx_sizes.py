"""Open sizes stay open through the arithmetic on shapes that exporters write."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper

import sol
from harness import Lambda, assert_close
from onnx_models import model_of, node, plans_for

RANDOM = np.random.default_rng(0)
IMAGE = {"x": [1, 2, "h", "w"]}
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def images(*sizes):
    return [[normal(1, 2, *size)] for size in sizes]


def resize(inputs, output="y", **attributes):
    return helper.make_node("Resize", inputs, [output], **attributes)


def pyramid():
    nodes = [
        node("Conv", "x w", "half", strides=[2, 2], pads=[1] * 4),
        node("Conv", "half w", "quarter", strides=[2, 2], pads=[1] * 4),
        node("Conv", "quarter w", "eighth", strides=[2, 2], pads=[1] * 4),
        resize(["eighth", "", "twice"], "up"),
        node("Add", "up quarter", "sum"),
        resize(["sum", "", "twice"], "upper"),
        node("Concat", "upper half", "y", axis=1),
    ]
    return model_of(nodes, IMAGE, {"y": None}, {"w": normal(2, 2, 3, 3), "twice": np.float32([1, 1, 2, 2])})


def test_a_feature_pyramid_takes_one_plan_for_each_remainder():
    assert plans_for(pyramid(), images((16, 24), (8, 8), (40, 16), (64, 72))) == 1
    assert plans_for(pyramid(), images((16, 24), (15, 24), (31, 8), (24, 16), (7, 32))) == 2


def test_a_size_that_a_pyramid_cannot_take_is_refused_after_one_that_it_can():
    model = sol.optimize(pyramid())
    model(normal(1, 2, 16, 16))
    with pytest.raises(sol.Error, match="sizes 6 and 5 differ"):
        model(normal(1, 2, 20, 16))


def test_an_open_size_is_split_into_pairs():
    model = model_of([node("Reshape", "x pairs", "y")], {"x": ["n"]}, {"y": None}, {"pairs": np.array([-1, 2])})
    assert plans_for(model, [[normal(n)] for n in (6, 2, 14)]) == 1


@pytest.mark.parametrize("scale", [0.5, 1.5, 1 / 3, 0.1])
def test_resizing_by_a_fraction(scale):
    weights = {"scales": np.float32([1, 1, scale, scale])}
    model = model_of([resize(["x", "", "scales"], mode="linear")], IMAGE, {"y": None}, weights)
    assert plans_for(model, images((30, 31), (11, 60), (90, 47))) == 1


def test_a_scale_that_rounds_unlike_its_fraction():
    weights = {"scales": np.float32([1, 1, 1, 1 / 41])}
    model = model_of([resize(["x", "", "scales"])], IMAGE, {"y": None}, weights)
    assert int(np.float32(1 / 41) * np.float32(41)) == 0
    plans_for(model, images((2, 100), (2, 82), (2, 83), (2, 41), (2, 123)))


@pytest.mark.parametrize(
    ("op", "number", "rounding"),
    [("Mul", 0.75, "Floor"), ("Div", 3, "Ceil"), ("Div", 7, "Identity"), ("Add", 1.5, "Floor")],
)
def test_sizes_that_pass_through_floats(op, number, rounding):
    nodes = [
        node("Shape", "x", "sizes", start=2),
        node("Cast", "sizes", "real", to=FLOAT),
        node(op, "real number", "changed"),
        node(rounding, "changed", "rounded"),
        node("Cast", "rounded", "whole", to=INT64),
        node("Concat", "leading whole", "wanted", axis=0),
        resize(["x", "", "", "wanted"], mode="linear"),
    ]
    model = model_of(nodes, IMAGE, {"y": None}, {"number": np.float32(number), "leading": np.array([1, 2])})
    assert plans_for(model, images((21, 30), (7, 9), (43, 14))) == 1


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_negative_size_is_divided_as_an_integer(op):
    nodes = [
        node("Shape", "x", "n"),
        node("Neg", "n", "negative"),
        node(op, "negative four", "part"),
        node("Abs", "part", "end"),
        node("Slice", "x zero end", "y"),
    ]
    model = model_of(nodes, {"x": ["n"]}, {"y": None}, {"four": np.array([4]), "zero": np.array([0])})
    assert plans_for(model, [[normal(n)] for n in (9, 14, 7, 23)]) == 1


def test_a_slice_between_the_ends_of_the_integers():
    weights = {"first": np.array([-(2**63)]), "last": np.array([2**63 - 1])}
    model = model_of([node("Slice", "x first last", "y")], {"x": ["n"]}, {"y": None}, weights)
    assert plans_for(model, [[normal(n)] for n in (9, 3)]) == 1


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: F.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8)), 4),
        (lambda x: F.pad(x, (0, -x.shape[3] % 8, 0, 0), mode="reflect"), 2),
        (lambda x: F.pad(x, (0, (8 - x.shape[3] % 8) % 8)).unflatten(3, (-1, 8)), 1),
        (lambda x: x.roll(3, 3).flip(2), 1),
        (lambda x: F.interpolate(x, (12, 12), mode="bilinear", antialias=True), 4),
        (lambda x: F.scaled_dot_product_attention(x, x, x), 1),
    ],
    ids=["pad", "reflect", "windows", "roll", "antialias", "attention"],
)
@pytest.mark.slow
def test_what_pytorch_exports(function, most):
    sizes = {"args": ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)}
    module = Lambda(lambda self, x: function(x)).eval()
    model = torch.onnx.export(module, (torch.randn(1, 2, 21, 30),), dynamic_shapes=sizes, verbose=False).model_proto
    assert plans_for(model, images(*[(n, 61 - n) for n in range(13, 48)])) <= most


def test_an_image_is_fitted_into_a_square():
    nodes = [
        node("Shape", "x", "sizes", start=2),
        node("Cast", "sizes", "real", to=FLOAT),
        node("ReduceMax", "real", "longest"),
        node("Div", "side longest", "scale"),
        node("Mul", "real scale", "scaled"),
        node("Cast", "scaled", "whole", to=INT64),
        node("Concat", "leading whole", "wanted", axis=0),
        resize(["x", "", "", "wanted"], mode="linear"),
    ]
    model = model_of(nodes, IMAGE, {"y": None}, {"side": np.float32(25), "leading": np.array([1, 2])})
    assert plans_for(model, images((21, 30), (21, 30))) == 1
    assert plans_for(model, images(*[(n, 70 - n) for n in range(11, 60, 3)])) == 3


@pytest.mark.parametrize(("start", "step"), [(0, 1), (0.5, 2), (64, -0.25)])
def test_a_range_of_floats_up_to_an_open_size(start, step):
    nodes = [node("Size", "x", "n"), node("Cast", "n", "limit", to=FLOAT), node("Range", "start limit step", "y")]
    model = model_of(nodes, {"x": ["n"]}, {"y": None}, {"start": np.float32(start), "step": np.float32(step)})
    assert plans_for(model, [[normal(n)] for n in (5, 1, 12, 33)]) == 1


def test_a_range_up_to_a_float_that_the_data_decides():
    nodes = [node("ReduceSum", "x", "limit", keepdims=0), node("Range", "start limit step", "y")]
    model = model_of(nodes, {"x": [2]}, {"y": None}, {"start": np.float32(0), "step": np.float32(1)})
    assert plans_for(model, [[np.float32([n, 2])] for n in (5, 1, 12)]) == 2
    assert plans_for(model, [[np.float32([n, 2])] for n in (5, 1.5, -2, 3)]) == 4


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_strides(mode):
    nodes = [
        node("Conv", "x w", "a", strides=[2, 3], auto_pad=mode),
        node("MaxPool", "a", "b", kernel_shape=[3, 2], strides=[2, 2], auto_pad=mode),
        node("Conv", "b point", "y", strides=[2, 2], auto_pad=mode),
    ]
    model = model_of(nodes, IMAGE, {"y": None}, {"w": normal(3, 2, 3, 5), "point": normal(2, 3, 1, 1)})
    assert plans_for(model, images(*[(n, n + 3) for n in range(9, 20)])) == 1


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "AveragePool", "LpPool"])
def test_same_padding_that_comes_out_negative(op, mode):
    nodes = [node(op, "x w" if op == "Conv" else "x", "y", kernel_shape=[1, 2], strides=[1, 8], auto_pad=mode)]
    model = model_of(nodes, IMAGE, {"y": None}, {"w": normal(3, 2, 1, 2)}, opset=19)
    assert plans_for(model, images(*[(2, n) for n in range(10, 18)])) <= 2


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_of_codes(mode):
    nodes = [node("ConvInteger", "x w zero", "y", strides=[2, 6], auto_pad=mode)]
    weights = {"w": RANDOM.integers(0, 256, (3, 2, 3, 2), "u1"), "zero": np.uint8(77)}
    model = model_of(nodes, {"x": ("u1", IMAGE["x"])}, {"y": ("i4", None)}, weights)
    assert plans_for(model, [[RANDOM.integers(0, 256, (1, 2, n, n + 3), "u1")] for n in range(5, 12)]) == 1


def test_an_empty_vector_is_joined_to_any_tensor():
    nodes = [node("Concat", "x none x", "y", axis=-2)]
    model = model_of(nodes, IMAGE | {"none": None}, {"y": None})
    x = normal(1, 2, 3, 4)
    assert_close(sol.optimize(model)(x, normal(0)), np.concatenate([x, x], -2))


@pytest.mark.parametrize(
    ("op", "more"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})]
)
@pytest.mark.parametrize("opset", [18, 19])
def test_a_pool_that_is_wider_than_its_input(op, more, opset):
    nodes = [node(op, "x", "y", kernel_shape=[3, 5], strides=[2, 3], pads=[0, 1, 0, 0], **more)]
    model = model_of(nodes, IMAGE, {"y": None}, opset=opset)
    assert plans_for(model, images((7, 9), (3, 4), (2, 9), (2, 3), (2, 2), (1, 9))) == 3


@pytest.mark.parametrize(
    ("taps", "strides", "more"),
    [
        ((2, 2), (2, 2), {}),
        ((6, 3), (3, 1), {"pads": [4, 1, 2, 0], "output_padding": [2, 0]}),
        ((4, 4), (2, 4), {"pads": [1, 5, 1, 0]}),
    ],
)
def test_transposed_convolutions_whose_phases_are_alike(taps, strides, more):
    nodes = [node("ConvTranspose", "x w b", "y", strides=strides, **more)]
    model = model_of(nodes, IMAGE, {"y": None}, {"w": normal(2, 3, *taps), "b": normal(3)})
    assert plans_for(model, images((5, 6), (2, 9), (8, 2))) == 1


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("positions", ["half_pixel", "asymmetric", "tf_crop_and_resize"])
@pytest.mark.parametrize("scales", [(1, 1.2), (2, 1.2), (2, 1)])
def test_a_resize_that_keeps_a_size(mode, positions, scales):
    nodes = [resize(["x", "region", "scales"], mode=mode, coordinate_transformation_mode=positions)]
    weights = {"region": np.float32([0, 0, 0, 0.3, 1, 1, 1, 0.8]), "scales": np.float32([1, 1, *scales])}
    plans_for(model_of(nodes, IMAGE, {"y": None}, weights), images((2, 4), (3, 7)))
