"""What SOL lacks of an ONNX model runs in ONNX Runtime, or is refused when the model is loaded."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import sol
from harness import assert_close, counting, requests, warnings_in
from onnx_models import graph_of, in_onnx_runtime, model_of, node

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(9, 4)).astype("f"), RANDOM.normal(size=(7, 4)).astype("f")
ML, MS = "ai.onnx.ml", "com.microsoft"
TRUTH = ("?", [])

pytestmark = pytest.mark.usefixtures("lenient")


def model_with(nodes, inputs=None, weights=None, name="example", **more):
    model = model_of(nodes, inputs or {"x": ["batch", 4]}, {"y": None}, weights, **more)
    model.opset_import.append(helper.make_opsetid(ML, 3))
    model.graph.name = name
    return model


def scaler(x, y):
    """An operator that SOL lacks."""
    return node("Scaler", x, y, domain=ML, offset=[1.0], scale=[2.0])


def refused(x, y):
    """An operator that SOL has, with an attribute that it lacks. ONNX Runtime ignores such a name."""
    return node("Sin", x, y, __private=1)


def around(make, **more):
    return model_with([node("Tanh", "x", "a"), make("a", "b"), node("Add", "b x", "y")], **more)


def in_a_loop(make):
    branches = {
        "then_branch": graph_of([make("v", "a")], {}, {"a": None}),
        "else_branch": graph_of([node("Add", "v x", "b")], {}, {"b": None}),
    }
    steps = [node("Less", "i two", "early"), node("If", "early", "next", **branches), node("Identity", "go", "on")]
    body = graph_of(steps, {"i": ("int64", []), "go": TRUTH, "v": None}, {"on": TRUTH, "next": None})
    return model_with([helper.make_node("Loop", ["five", "", "x"], ["y"], body=body)], weights={"two": 2, "five": 5})


@pytest.mark.parametrize(
    "make, operator, reason",
    [(scaler, "ai.onnx.ml::Scaler", "SOL lacks this operator"), (refused, "Sin", "its attribute __private")],
)
def test_a_fallback_is_counted_warned_of_and_explained(make, operator, reason, capsys):
    sol.config["verify"] = True
    model = around(make, name=f"around {operator}")
    fast, session = sol.optimize(model), sol.onnx.InferenceSession(model.SerializeToString())
    for call in (fast, lambda x: session.run(None, {"x": x})[0]):
        call(X)
        with counting() as added:
            for x in (X[:1], X[:5], X):
                assert_close(call(x), in_onnx_runtime(model)(x))
        assert (added["compiled_calls"], added["fallback_ops"], added["eager_calls"], requests(added)) == (3, 3, 0, 0)
    [warning] = warnings_in(capsys)
    assert f"runs some operators in ONNX Runtime: {operator} ({reason}" in warning
    for each in (fast, session):
        [fallback] = sol.explain(each).fallbacks
        assert (fallback.operator, fallback.count, fallback.line) == (operator, 1, "b") and reason in fallback.reason
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match=operator):
        fast(X)
    for load in (sol.optimize, sol.onnx.InferenceSession):
        with pytest.raises(sol.Error, match=operator):
            load(model.SerializeToString())


@pytest.mark.parametrize("make", [scaler, refused])
def test_a_fallback_inside_a_branch_inside_a_loop(make):
    with counting() as added:
        assert_close(sol.optimize(in_a_loop(make))(X), in_onnx_runtime(in_a_loop(make))(X))
    assert (added["compiled_calls"], added["fallback_ops"]) == (1, 2)


def test_constants_replaced_initializers_and_the_attributes_of_a_function():
    inner = node("CDist", "p q", "r", domain=MS)
    inner.attribute.add(name="metric", ref_attr_name="kind", type=onnx.AttributeProto.STRING)
    function = helper.make_function("own", "Far", ["p", "q"], ["r"], [inner], [helper.make_opsetid(MS, 1)], ["kind"])
    nodes = [node("Far", "x w", "d", domain="own", kind="euclidean"), node("Neg", "d", "y")]
    fast = sol.optimize(model_with(nodes, {"x": ["batch", 4], "w": [7, 4]}, {"w": W}, functions=[function]))
    with counting() as added:
        for w, given in [(W, {}), (W * 2, {"w": W * 2}), (W * 3, {"w": W * 3})]:
            assert_close(fast(X, **given), -np.linalg.norm(X[:, None] - w, axis=-1))
    assert added["fallback_ops"] == 3


def test_unused_results_and_other_dtypes():
    classify = node(
        "LinearClassifier", "x", "label scores", domain=ML, coefficients=W.ravel(), intercepts=[0.0] * 7,
        classlabels_ints=list(range(7)),
    )  # fmt: skip
    model = model_with([classify, node("Cast", "label", "y", to=TensorProto.FLOAT)])
    with counting() as added:
        assert_close(sol.optimize(model)(X), in_onnx_runtime(model)(X))
    assert (added["compiled_calls"], added["fallback_ops"]) == (1, 1)


def test_sizes_that_depend_on_values_need_no_plan_each():
    fast = sol.optimize(model_with([node("Unique", "x", "a", __private=1), node("Neg", "a", "y")], {"x": [8]}))
    for count in (2, 3):
        fast(np.arange(8) % count)
    with counting() as added:
        for count in range(2, 9):
            assert_close(fast(np.arange(8) % count), -np.arange(count, dtype="f"))
    assert (added["fallback_ops"], requests(added)) == (7, 0)


def test_nodes_that_are_refused_alike_are_found_together(monkeypatch):
    from sol._core.program import runner

    asked, request = [], runner.request_plan
    monkeypatch.setattr(runner, "request_plan", lambda *args: asked.append(args) or request(*args))
    model = model_with([refused(a, b) for a, b in zip("xabcd", "abcdy", strict=True)])
    fast = sol.optimize(model, X)
    assert len(asked) < 5 and sol.explain(fast).fallbacks[0].count == 5
    assert_close(fast(X), in_onnx_runtime(model)(X))


def test_a_bad_call_does_not_become_a_fallback(capsys):
    fast = sol.optimize(model_with([node("Add", "x z", "y")], {"x": ["a"], "z": ["b"]}))
    with pytest.raises(sol.Error, match=r'Add "y": the sizes .* differ'):
        fast(X[0], X[0, :3])
    with counting() as added:
        assert_close(fast(X[0], X[1]), X[0] + X[1])
    assert (added["compiled_calls"], added["fallback_ops"], warnings_in(capsys)) == (1, 0, [])


def test_what_cannot_cross_to_a_plan_runs_whole(capsys):
    names = {"domain": ML, "cats_int64s": [0, 1], "cats_strings": ["no", "yes"]}
    nodes = [
        node("Cast", "x", "i", to=TensorProto.INT64),
        node("CategoryMapper", "i", "words", **names),
        node("CategoryMapper", "words", "j", **names),
        node("Cast", "j", "y", to=TensorProto.FLOAT),
    ]
    fast = sol.optimize(model := model_with(nodes))
    with counting() as added:
        assert_close([fast(X), fast(X)], [in_onnx_runtime(model)(X)] * 2)
    assert (added["eager_calls"], added["compiled_calls"], len(warnings_in(capsys))) == (2, 0, 1)


def test_an_operator_that_neither_has_is_refused_at_once():
    model = around(lambda x, y: node("Magic", x, y, domain="own"))
    with pytest.raises(sol.Error, match=r'SOL lacks an operator: own::Magic \("b"\); ONNX Runtime refuses'):
        sol.optimize(model)
    with pytest.raises(sol.onnx.Fail, match="Magic"):
        sol.onnx.InferenceSession(model.SerializeToString())


def test_gradients_deployment_and_solctl_refuse_it(site, tmp_path):
    onnx.save(model := around(scaler), path := tmp_path / "m.onnx")
    module = sol.optimize(path, framework="pytorch")
    assert_close(module(torch.from_numpy(X)).numpy(), in_onnx_runtime(model)(X))
    with torch.enable_grad(), pytest.raises(sol.Error, match="Scaler runs as a fallback, and gradients cannot pass"):
        module(torch.from_numpy(X).requires_grad_())
    for given in (path, sol.optimize(path)):
        with pytest.raises(sol.Error, match=r"cannot be deployed: .*Scaler"):
            sol.deploy(given, X, path=tmp_path / "out")
    done = site.solctl("compile", path, "--shape", "x=1,4")
    assert done.returncode == 1 and "SOL lacks an operator: ai.onnx.ml::Scaler" in done.stderr


def looping(steps):
    body = graph_of(
        [*steps, node("Identity", "go", "on")], {"i": ("int64", []), "go": TRUTH, "v": None}, {"on": TRUTH, "w": None}
    )
    return model_with([helper.make_node("Loop", ["five", "", "x"], ["y"], body=body)], weights={"five": 5})


@pytest.mark.parametrize(
    "model",
    [
        model_with([node("NonZero", "x", "i"), node("Cast", "i", "f", to=TensorProto.FLOAT), refused("f", "y")]),
        model_with([node("Squeeze", "x one", "a"), refused("a", "y")], {"x": ["batch", "length"]}, {"one": [1]}),
        model_with([node("Add", "x z", "y")], {"x": [3], "z": [4]}),
        looping([refused("v", "w")]),
    ],
    ids=["after a count", "with one size only", "with fixed sizes that differ", "in a loop"],
)
def test_strict_refuses_a_model_when_it_is_loaded(model):
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match=r'"[yw]": (its attribute __private|the sizes)'):
        sol.optimize(model)


def test_a_guess_never_refuses_a_model():
    sol.config["strict"] = True
    model = model_with([node("Reshape", "x shape", "y")], {"x": ["length"]}, {"shape": [3, 7]})
    assert sol.optimize(model)(np.zeros(21)).shape == (3, 7)
    branches = {
        "then_branch": graph_of([refused("x", "a")], {}, {"a": None}),
        "else_branch": graph_of([node("Neg", "x", "b")], {}, {"b": None}),
    }
    model = model_with([node("If", "which", "y", **branches)], {"x": [9, 4], "which": TRUTH})
    assert_close(sol.optimize(model)(X, False), -X)
    model = model_with(
        [node("Dropout", "x half trains", "y")], {"x": [9, 4], "trains": TRUTH}, {"half": np.float32(0.5)}
    )
    assert_close(sol.optimize(model)(X, False), X)


def test_without_onnx_runtime_it_is_refused_when_it_is_loaded(tmp_path):
    script = """if True:
    import sys
    sys.modules["onnxruntime"] = None
    import sol
    for path in sys.argv[1:]:
        try:
            sol.onnx.InferenceSession(path)
        except sol.Error as error:
            print(error)
    """
    paths = [tmp_path / "lacking.onnx", tmp_path / "refused.onnx"]
    for make, path in zip((scaler, refused), paths, strict=True):
        onnx.save(around(make), path)
    printed = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True).stdout
    assert "SOL lacks an operator: ai.onnx.ml::Scaler" in printed
    assert 'Sin "b": its attribute __private is not supported' in printed
