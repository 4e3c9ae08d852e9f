import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_nodes
import sol
from harness import assert_close, counting, requests
from onnx_models import graph_of, in_onnx_runtime, model_of, node

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(5, 4, 6)).astype("f"), RANDOM.normal(size=(6, 300)).astype("f")


def dense():
    return model_of([node("MatMul", "x w", "y")], {"x": ["batch", "length", 6]}, {"y": None}, {"w": W})


@pytest.fixture
def file(tmp_path):
    """With its weights in a file of their own."""
    (tmp_path / "folder").mkdir()
    onnx.save(dense(), tmp_path / "folder/m.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "folder/m.onnx"


@pytest.mark.full
def test_all_node_tests_and_their_table():
    refusals = {case.name: onnx_nodes.refusal_of(case) for case in onnx_nodes.numeric_cases()}
    assert list(refusals.values()).count(None) >= 0.9 * len(refusals)
    assert onnx_nodes.table(refusals) == onnx_nodes.TABLE.read_text()


@pytest.mark.slow
def test_one_node_test_in_eight():
    refusals = [onnx_nodes.refusal_of(case) for case in onnx_nodes.numeric_cases()[::8]]
    assert refusals.count(None) >= 0.9 * len(refusals)


@pytest.mark.parametrize(
    "opset, nodes",
    [
        (7, [node("Upsample", "x", "y", scales=[1.0, 1.0, 2.0])]),
        (9, [node("Slice", "x", "y", starts=[1], ends=[-1], axes=[2])]),
        (10, [node("Clip", "x", "h", min=0.0), node("Pad", "h", "y", pads=[0, 1, 0, 0, 0, 2], value=3.0)]),
        (11, [node("LogSoftmax", "x", "h"), node("ReduceSum", "h", "y", axes=[1])]),
        (12, [node("Unsqueeze", "x", "h", axes=[1]), node("Split", "h", "y other", axis=3, split=[2, 4])]),
    ],
)
def test_an_operator_means_what_it_does_in_its_opset(opset, nodes, both_settings):
    model = model_of(nodes, {"x": [5, 4, 6]}, {"y": None}, opset=opset)
    assert_close(sol.optimize(model)(X), in_onnx_runtime(model)(X))


def test_shape_arithmetic_needs_one_plan_for_all_sizes():
    nodes = [
        node("Shape", "x", "shape"),
        node("Split", "shape", "batch length width"),
        node("Mul", "batch length", "rows"),
        node("Concat", "rows width", "target", axis=0),
        node("Reshape", "x target", "y"),
    ]
    fast = sol.optimize(model_of(nodes, {"x": ["batch", "length", 6]}, {"y": None}))
    with counting() as added:
        for x in (X[:1, :1], X, X[:2, :3]):
            assert_close(fast(x), x.reshape(-1, 6), 0)
    assert requests(added) == 1


def test_a_branch_inside_a_loop_and_a_function(both_settings):
    branches = {
        "then_branch": graph_of([node("Twice", "v", "a", domain="own")], {}, {"a": None}),
        "else_branch": graph_of([node("Add", "v x", "b")], {}, {"b": None}),
    }
    steps = [node("Less", "i two", "early"), node("If", "early", "next", **branches), node("Neg", "next", "seen")]
    truth = ("?", [])
    body = graph_of(
        [*steps, node("Identity", "go", "on")],
        {"i": ("int64", []), "go": truth, "v": None},
        {"on": truth, "next": None, "seen": None},
    )
    twice = helper.make_function("own", "Twice", ["p"], ["q"], [node("Add", "p p", "q")], [helper.make_opsetid("", 17)])
    loop = helper.make_node("Loop", ["n", "", "x"], ["y", "all"], body=body)
    model = model_of([loop], {"x": [6], "n": ("int64", [])}, {"y": None, "all": None}, {"two": 2}, functions=[twice])
    fast = sol.optimize(model)
    for count in map(np.array, (1, 5)):
        assert_close(fast(X[0, 0], count), in_onnx_runtime(model)(X[0, 0], count))


def test_inputs_are_cast_and_checked():
    fast = sol.optimize(dense())
    assert_close(fast(x=X.astype(np.float64)[:, ::2]), X[:, ::2] @ W)
    with pytest.raises(sol.Error, match=r'"x" takes float32\[batch, length, 6\], and got float32\[4, 6\]'):
        fast(X[0])
    with pytest.raises(TypeError, match="unknown input 'xs'; the nearest is 'x'"):
        fast(xs=X)
    with pytest.raises(ValueError, match="cannot hold"):
        sol.optimize(model_of([node("Neg", "i", "y")], {"i": ("int32", [1])}, {"y": ("int32", [1])}))([2**40])


def test_an_unknown_shape_shows_how_to_give_it():
    with pytest.raises(ValueError, match=r"'x' has the shape \[None, None, 6\].*shapes=\{'x': \[1, 128, 6\]\}"):
        sol.optimize(dense(), shapes={})
    fast = sol.optimize(dense(), shapes={"x": [None, 9, 6]})
    with counting() as added:
        fast(X)
    assert requests(added) == 0


def test_all_that_is_lacking_is_named_at_once():
    nodes = [node("TfIdfVectorizer", "x", "a", name="first"), node("Magic", "a", "y", name="second", domain="own")]
    with pytest.raises(sol.Error, match=r'TfIdfVectorizer \("first"\); own::Magic \("second"\)'):
        sol.optimize(model_of(nodes, {"x": [2, 2]}, {"y": None}))


@pytest.mark.parametrize(
    "content, cause",
    [
        (dense().SerializeToString()[:999], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model: it is a"),
        (b"", "empty"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_named_as_such(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(sol.Error, match=f"m.onnx: .*{cause}"):
        sol.optimize(file)


@pytest.mark.parametrize("how", ["missing", "short", "relative", "absolute", "link"])
def test_external_data_has_to_be_whole_and_in_the_folder(file, how):
    assert_close(sol.optimize(file)(X), X @ W)
    outside = file.with_name("weights").rename(file.parents[1] / "secret")
    model = onnx.load(file, load_external_data=False)
    places = {"relative": "../secret", "absolute": str(outside)}
    model.graph.initializer[0].external_data[0].value = places.get(how, "weights")
    file.write_bytes(model.SerializeToString())
    if how == "link":
        file.with_name("weights").symlink_to(outside)
    if how == "short":
        file.with_name("weights").write_bytes(b"1234")
    with pytest.raises(sol.Error, match={"missing": "missing", "short": "truncated"}.get(how, "outside")):
        sol.optimize(file)


@pytest.mark.full
def test_a_model_past_2_gb(tmp_path):
    rows = 2**18 + 9
    model = model_of([node("Gather", f"{w} i", w.upper()) for w in "ab"], {"i": ("int64", [1])}, dict.fromkeys("AB"))
    with (tmp_path / "weights").open("wb") as data:
        for number, name in enumerate("ab"):
            tensor = model.graph.initializer.add(name=name, data_type=1, dims=[rows, 1024], data_location=1)
            for key, value in {"location": "weights", "offset": number * rows * 4096, "length": rows * 4096}.items():
                tensor.external_data.add(key=key, value=str(value))
            data.seek(((number + 1) * rows - 1) * 4096)
            data.write(np.full(1024, number + 1, "f").tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert [x.mean() for x in sol.optimize(tmp_path / "m.onnx")([rows - 1])] == [1, 2]


def test_no_framework_is_imported(file):
    script = "import sol, sys; print(sol.optimize(sys.argv[1])([[[1] * 6]]).shape, *sys.modules)"
    words = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True, check=True).stdout
    assert words.startswith("(1, 1, 300)") and {"torch", "onnx", "tensorflow"}.isdisjoint(words.split())


def test_solctl_compiles_and_runs(site, file, tmp_path):
    refused = site.solctl("compile", file)
    assert refused.returncode == 1 and '--shape "x=1,128,6"' in refused.stderr
    assert site.report("compile", file, "--shape", "x=5,4,6", "--budget", "0")["networks_compiled"] == 1
    np.save(tmp_path / "x.npy", X)
    report = site.report("run", file, tmp_path / "x.npy", "--output", tmp_path / "out", "--budget", "0")
    assert report["network_hits"] == 1
    assert_close(np.load(report["outputs"][0]["file"]), X @ W)


def test_names_in_a_model_cannot_steer_the_terminal(site, tmp_path):
    name = "y\x1b[2J\x7f\x9b\u202e\u2066"
    onnx.save(model_of([node("Relu", "x", name)], {"x": [5, 4, 6]}, {name: None}), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    command = "run", tmp_path / "m.onnx", tmp_path / "x.npy", "--output", tmp_path / "out", "--budget", "0"
    table, line = (site.solctl(*command, *form).stdout for form in ([], ["--json"]))
    assert r"\x7f\x9b\u202e\u2066" in table
    assert (table + line).replace("\n", "").isprintable()
    assert json.loads(line)["outputs"][0]["name"] == name


def test_solctl_compiles_for_a_gpu_that_is_absent(site, file):
    reports = [site.report("compile", file, "--shape", "x=5,4,6", "--target", "nvidia:sm_90") for _ in range(2)]
    assert [(each["networks_compiled"], each["network_hits"]) for each in reports] == [(1, 0), (0, 1)]


def test_a_model_runs_on_a_gpu():
    sol.device.set("opencl")
    with counting() as added:
        assert_close(sol.optimize(dense())(X), X @ W)
    assert added["weight_bytes_uploaded"] >= W.nbytes
