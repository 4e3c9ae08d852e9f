"""Single ONNX operators against ONNX Runtime, in the forms and at the sizes that the node tests leave out."""

import numpy as np
import pytest

import sol
from harness import assert_close, counting, requests
from onnx_models import in_onnx_runtime, model_of, node

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def assert_agrees(model, *calls, share=1e-5):
    """Only the first call may compile. Returns the compiled model."""
    ours, theirs = sol.optimize(model), in_onnx_runtime(model)
    assert_close(ours(*calls[0]), theirs(*calls[0]), share)
    with counting() as added:
        for inputs in calls[1:]:
            assert_close(ours(*inputs), theirs(*inputs), share)
    assert requests(added) == 0
    return ours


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
