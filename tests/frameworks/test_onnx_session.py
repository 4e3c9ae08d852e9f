"""sol.onnx.InferenceSession, beside ONNX Runtime's."""

import json
import os
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import InferenceSession as ImportedEarly
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

import sol
from harness import assert_close, counting, requests, warnings_in
from onnx_models import graph_of, model_of, node
from sol._core.program import runner
from sol.onnx import InferenceSession, runtime

RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.normal(size=shape).astype("f") for shape in [(5, 6), (6, 200), (200,)])
K = np.array(3)
FEED = {"x": X, "k": K}


def example():
    """`b` is an initializer that a call may replace."""
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "y"), node("Neg", "k", "j")]
    inputs = {"x": ["batch", 6], "k": ("int64", []), "b": [200]}
    model = model_of(nodes, inputs, {"y": [None, None], "j": ("int64", [])}, {"w": W, "b": B}, producer_name="tests")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.doc_string, model.graph.doc_string, model.domain = "A model", "A graph", "org.example"
    helper.set_model_props(model, {"characters": "a\nß"})
    return model


MODEL = example().SerializeToString()
OF_STRINGS = model_of([node("Cast", "x", "y", to=TensorProto.STRING)], {"x": [2]}, {"y": ("O", [2])})


@pytest.fixture
def installed():
    sol.onnx.install()
    yield
    sol.onnx.uninstall()


@pytest.fixture
def external(tmp_path):
    onnx.save(example(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "m.onnx"


def python(script, *args, **environment):
    command = [sys.executable, "-c", script, *args]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_it_describes_a_model_as_onnx_runtime_does():
    ours, theirs = InferenceSession(MODEL), onnxruntime.InferenceSession(MODEL)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(str, getattr(ours, method)())) == list(map(str, getattr(theirs, method)()))
    for name in [name for name in dir(theirs.get_modelmeta()) if not name.startswith("_")]:
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )
    assert isinstance(ours, onnxruntime.InferenceSession)
    with pytest.raises(sol.onnx.NotImplemented, match="lacks get_tuning_results"):
        ours.get_tuning_results()


@pytest.mark.parametrize(
    "names, changes",
    [
        (None, {}),
        (["j", "y", "j"], {}),
        ([], {"x": X.tolist()}),
        (["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}),
        (["y"], {"x": X[::2]}),
        (["y"], {"x": X[:0]}),
        (["y"], {"b": B * 2}),
        (["y"], {"b": None}),
        (["j"], {"k": np.array([4])}),
    ],
)
def test_it_runs_as_onnx_runtime_does(names, changes):
    with counting() as added:
        results = InferenceSession(MODEL).run(names, FEED | changes)
    assert_close(results, onnxruntime.InferenceSession(MODEL).run(names, FEED | changes))
    assert type(results) is list and added["compiled_calls"] == 1


@pytest.mark.parametrize(
    "names, feed",
    [
        (None, {"x": X}),
        (None, FEED | {"other": X}),
        (None, FEED | {"w": W}),
        (None, FEED | {"x": X.astype("d")}),
        (None, FEED | {"x": X[0]}),
        (None, FEED | {"x": X[:, :5]}),
        (None, FEED | {"b": B[:1]}),
        (None, FEED | {"k": 3}),
        (None, FEED | {"k": ["three"]}),
        (["h"], FEED),
        ("y", FEED),
    ],
)
def test_a_bad_call_raises_what_onnx_runtime_raises(names, feed):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(MODEL).run(names, feed)
    session = InferenceSession(MODEL)
    session.run(None, FEED)
    with pytest.raises(theirs.type):
        session.run(names, feed)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("model", ["absent.onnx", b"junk", MODEL[:99], 7], ids=range(4))
def test_a_bad_model_raises_what_onnx_runtime_raises(model, strict):
    sol.config["strict"] = strict
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model)
    with pytest.raises(theirs.type):
        InferenceSession(model)


def test_an_index_out_of_range_is_an_invalid_argument():
    model = model_of([node("Gather", "w k", "y")], {"k": ("int64", [])}, {"y": None}, {"w": W})
    with pytest.raises(their_errors.InvalidArgument):
        InferenceSession(model.SerializeToString()).run(None, {"k": np.array(6)})


def test_terminate_stops_a_run():
    truth = ("?", [])
    steps = [node("Identity", "go", "on"), node("Cos", "v", "next")]
    body = graph_of(steps, {"i": ("int64", []), "go": truth, "v": [6]}, {"on": truth, "next": [6]})
    loop = helper.make_node("Loop", ["n", "", "x"], ["y"], body=body)
    session = InferenceSession(model_of([loop], {"x": [6], "n": ("int64", [])}, {"y": None}).SerializeToString())
    options = onnxruntime.RunOptions()
    assert_close(session.run(None, {"x": X[0], "n": np.array(1)}, options)[0], np.cos(X[0]))
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for steps in (2**40, 1):
        with pytest.raises(their_errors.Fail, match="terminate"):
            session.run(None, {"x": X[0], "n": np.array(steps)}, options)


def test_an_active_adapter_is_refused(tmp_path):
    stored, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    stored.set_parameters({"b": onnxruntime.OrtValue.ortvalue_from_numpy(B)})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    session = InferenceSession(MODEL)
    assert_close(session.run(["y"], FEED, options), [X @ W + B])
    options.add_active_adapter(adapter)
    with pytest.raises(their_errors.NotImplemented, match="LoRA"):
        session.run(None, FEED, options)


def test_run_async_and_ort_values():
    session, answers = InferenceSession(MODEL), queue.Queue()
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    results, data, complaint = answers.get(timeout=60)
    assert_close(results, [X @ W + B])
    assert (data, complaint) == ("mine", "")
    session.run_async(["z"], FEED, lambda *answer: answers.put(answer), None)
    assert "unknown output" in answers.get(timeout=60)[2]
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
    [value] = session.run_with_ort_values(["y"], values)
    assert isinstance(value, onnxruntime.OrtValue)
    assert_close(value.numpy(), X @ W + B)


def test_an_array_outlives_its_ort_value():
    session = InferenceSession(MODEL)

    def from_values():
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
        return session.run_with_ort_values(["y"], values)[0].numpy()

    def from_a_binding():
        binding = session.io_binding()
        for name, x in FEED.items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    kept = [from_values(), from_a_binding()]
    for _ in range(3):  # These would take over memory that had been freed.
        session.run(None, FEED | {"x": X * 9})
    assert_close(kept, [X @ W + B] * 2)


def test_a_binding_reads_and_writes_the_callers_memory():
    session, x, y = InferenceSession(MODEL), X.copy(), np.empty((5, 200), "f")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("k", K)
    binding.bind_output("j")
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_close([y, *binding.copy_outputs_to_cpu()], [x @ W + B, np.array(-3), x @ W + B])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.bind_ortvalue_output("y", value := onnxruntime.OrtValue.ortvalue_from_shape_and_type([5, 200], np.float32))
    session.run_with_iobinding(binding)
    assert_close(value.numpy(), y, 0)
    binding.bind_output("y", "cpu", 0, np.float32, [200], y.ctypes.data)
    with pytest.raises(RuntimeError, match=r"is bound to float32\[200\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(sol.onnx.NotImplemented, match="host memory"):
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.ctypes.data)
    with pytest.raises(ValueError, match="another session's"):
        InferenceSession(MODEL).run_with_iobinding(binding)


def test_threads_and_providers_reach_the_plan(monkeypatch):
    seen, request = [], runner.request_plan
    monkeypatch.setattr(runner, "request_plan", lambda *args: seen.append(args[1]) or request(*args))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    with pytest.warns(UserWarning, match="no device for the provider 'CoreMLExecutionProvider'"):
        session = InferenceSession(MODEL, options, [("CoreMLExecutionProvider", {}), "CPUExecutionProvider"])
    session.run(None, FEED)
    assert (seen[0].threads, session.get_providers()) == (3, ["CPUExecutionProvider"])
    assert session.get_session_options().intra_op_num_threads == 3
    with pytest.raises(ValueError, match="one dict for each provider"):
        session.set_providers(["CPUExecutionProvider"], [])


def test_a_gpu_provider_offloads(monkeypatch):
    from sol.onnx.sessions import providers

    monkeypatch.setitem(providers._FAMILIES, "CUDAExecutionProvider", "opencl")
    session = InferenceSession(MODEL)
    session.set_providers(["CUDAExecutionProvider"], [{"device_id": 0}])
    with counting() as added:
        assert_close(session.run(["y"], FEED), [X @ W + B])
    assert added["weight_bytes_uploaded"] >= W.nbytes
    assert session.get_providers() == sol.onnx.get_available_providers()


@pytest.mark.parametrize("how, key", [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_options_that_change_the_model_are_honoured(external, how, key):
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(W * 2)
    options.add_initializer("w", value)
    getattr(options, f"add_free_dimension_override_by_{how}")(key, 5)
    session = InferenceSession(external, options)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([5, 6], [5, 200])
    assert_close(session.run(["y"], FEED), [X @ W * 2 + B])
    with pytest.raises(their_errors.InvalidArgument):
        session.run(None, FEED | {"x": X[:2]})


@pytest.mark.parametrize("in_files", [False, True])
def test_external_data_in_memory_is_left_to_onnx_runtime(external, in_files):
    options, doubled = onnxruntime.SessionOptions(), W * 2
    if in_files:
        options.add_external_initializers_from_files_in_memory(["weights"], [doubled.view("u1").ravel()], [W.nbytes])
    else:
        value = onnxruntime.OrtValue.ortvalue_from_numpy(doubled)
        options.add_external_initializers(["w"], [value])
    with pytest.raises(sol.Error, match="its session options"):
        InferenceSession(external, options)
    sol.config["strict"] = False
    assert_close(InferenceSession(external, options).run(["y"], FEED), [X @ doubled + B])


def test_bytes_with_a_folder_a_profile_and_a_saved_model(external, tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(runtime.FOLDER_SETTING, str(tmp_path))
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(external.read_bytes(), options)
    assert_close(session.run(["y"], FEED), [X @ W + B])
    assert session.get_profiling_start_time_ns() > 0
    written = session.end_profiling()
    assert [str(path) for path in tmp_path.glob("profile*")] == [written]
    with open(written) as file:
        assert [event["name"] for event in json.load(file)] == ["session_initialization", "model_run"]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    InferenceSession(MODEL, options)
    assert_close(onnxruntime.InferenceSession(tmp_path / "saved.onnx").run(["y"], FEED), [X @ W + B])


def test_optimize_takes_sessions_and_bytes(external):
    session = sol.optimize(onnxruntime.InferenceSession(external), kwargs=FEED)
    with counting() as added:
        assert_close(session.run(["y"], FEED), [X @ W + B])
    assert (type(session), requests(added), added["compiled_calls"]) == (InferenceSession, 0, 1)
    assert sol.explain(session).networks[0].kernels
    assert_close(sol.optimize(MODEL)(X, K)[0], X @ W + B)


@pytest.mark.parametrize("form", ["strings", "ort"])
def test_a_model_that_sol_cannot_read_runs_in_onnx_runtime(form, tmp_path, capsys):
    path, feed = tmp_path / f"{form}.{'ort' if form == 'ort' else 'onnx'}", {"x": X[0, :2]}
    if form == "ort":
        options, feed = onnxruntime.SessionOptions(), FEED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(MODEL, options)
    else:
        onnx.save(OF_STRINGS, path)
    for load in (InferenceSession, sol.optimize):
        with pytest.raises(sol.Error):
            load(path)
    sol.config["strict"] = False
    session, expected = InferenceSession(path), onnxruntime.InferenceSession(path).run(["y"], feed)[0]
    with counting() as added:
        np.testing.assert_array_equal(session.run(["y"], feed)[0], expected)
        results = sol.optimize(path)(**feed)
        np.testing.assert_array_equal(results[0] if form == "ort" else results, expected)
    assert (added["eager_calls"], added["compiled_calls"], len(warnings_in(capsys))) == (2, 0, 1)
    assert list(sol.explain(session).refusals.values()) == [1]
    with pytest.raises(sol.onnx.InvalidArgument):
        session.run(["z"], feed)


def test_install_reaches_every_name_and_subclass(request):
    class Early(ImportedEarly):
        def __init__(self):
            ImportedEarly.__init__(self, MODEL, providers=["CPUExecutionProvider"])

        def run(self, feed):
            return super().run(["y"], feed)

    before = onnxruntime.InferenceSession(MODEL)
    request.getfixturevalue("installed")
    sol.config["verify"] = True
    session, early = onnxruntime.InferenceSession(MODEL), Early()
    binding = onnxruntime.IOBinding(session)
    for name, x in FEED.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y")
    with counting() as added:
        session.run_with_iobinding(binding)
        results = [binding.copy_outputs_to_cpu(), early.run(FEED), before.run(["y"], FEED)]
    assert_close(results, [[X @ W + B]] * 3)
    assert added["compiled_calls"] == 2 and isinstance(session, ImportedEarly) and sol.explain(early).networks
    assert not hasattr(runtime.session(MODEL), "_sol")
    sol.onnx.uninstall()
    with counting() as added:
        assert_close(session.run(None, FEED), onnxruntime.InferenceSession(MODEL).run(None, FEED))
    assert added["compiled_calls"] == 1


def test_sol_disable_leaves_onnx_runtime_in_place(monkeypatch, request, capsys):
    monkeypatch.setenv("SOL_DISABLE", "1")
    request.getfixturevalue("installed")
    theirs = onnxruntime.InferenceSession(MODEL)
    with counting() as added:
        assert_close(InferenceSession(MODEL).run(None, FEED), theirs.run(None, FEED), 0)
    assert sol.optimize(theirs) is theirs and not added and not warnings_in(capsys)


WITHOUT_ONNX_RUNTIME = """
import sys
sys.modules.update(onnxruntime=None, onnx=None, google=None)
import numpy as np, sol
assert "sol.onnx" not in sys.modules
sol.onnx.install()
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

options, x, w = ort.SessionOptions(), np.ones((2, 6), "f"), np.ones((6, 200), "f")
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(w))
options.add_free_dimension_override_by_name("batch", 2)
session = ort.InferenceSession(sys.argv[1], options, ort.get_available_providers()[-1:])
feed = {"x": ort.OrtValue.ortvalue_from_numpy(x), "k": np.array(1), "b": np.zeros(200, "f")}
[y] = session.run_with_ort_values(["y"], feed, ort.RunOptions())
assert (y.data_type(), y.shape(), y.numpy().mean()) == ("tensor(float)", [2, 200], 6)
try:
    session.run(None, feed | {"x": x[:1]})
except InvalidArgument as error:
    print(error)
try:
    ort.InferenceSession(sys.argv[2])
except ort.NotImplemented as error:
    print(error)
"""


def test_it_needs_neither_onnx_runtime_nor_onnx(external, tmp_path):
    onnx.save(OF_STRINGS, tmp_path / "strings.onnx")
    printed = python(WITHOUT_ONNX_RUNTIME, external, tmp_path / "strings.onnx").stdout
    assert "takes the shape [2, 6]" in printed and "tensors of string are not supported" in printed
