import importlib
import inspect
import types

import numpy as np
import pytest

import sol
from harness import assert_close, counting, requests, warnings_in

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": RANDOM.normal(size=(3, 4, 6)).astype("f"),
    "wide": RANDOM.normal(size=(4, 1)),
    "m": RANDOM.normal(size=(6, 5)).astype("f"),
    "i": np.int32([2, 0, -1]),
    "small": np.int8([[100], [-7], [3]]),
}
X, M = ARRAYS["x"], ARRAYS["m"]


def in_place(x, m):
    y = (x @ m).reshape(3, -1)
    y -= y.max(1, keepdims=True)
    y[y < -2] = 0
    total = y.sum()
    before, total = total, total + 1
    return y, before, total


FUNCTIONS = {
    "promotion": lambda x, wide, i, small: [
        x + wide,
        x * 2.5,
        i / 2,
        small * 2,
        small + i,
        i + 0.5,
        x > 0,
        np.sqrt(i * i),
    ],
    "integers": lambda i, small: [small // i[:1], small % -3, i**2, -small >> 1, (i > 0) + (i < 2), ~i, abs(small)],
    "functions": lambda x: [np.exp(x), np.tanh(x), np.log1p(x * x), x**3, np.round(x, 1), np.clip(x, -1, None)],
    "reductions": lambda x, small: [
        x.sum(),
        x.mean((0, 2)),
        x.std(1, ddof=1),
        small.sum(0),
        x.argmax(),
        (x > 2).any(1),
    ],
    "scans": lambda x, i: [x.cumsum(1), np.cumprod(i), np.sort(x), x.argsort(0), np.linalg.norm(x, axis=-1)],
    "products": lambda x, m: [x @ m, x[0, 0] @ m, np.dot(m.T, x[0, 0]), np.einsum("...k,kj", x, m), np.outer(m, m[0])],
    "captured": lambda x: [np.tensordot(x, M, 1), x[..., :5] @ M.T, np.maximum(x, [[0.5]] * 4), np.where(x > 0, x, 0)],
    "slices": lambda x: [x[1], x[:, ::-2, 1:-1], x[..., None, 0], x[-1, -1, -1], x[:, 9:], x.T, x.mT, np.flip(x, 1)],
    "indices": lambda x, i: [x[i], x[:, i, i], x[i, :, 0], x[[0, 1]], np.take(x, i, 1), x[np.arange(3), i]],
    "joins": lambda x, i: [
        np.concatenate([x, x[:1]]),
        np.stack([i, i], -1),
        np.vstack([i, [1.0, 2, 3]]),
        *np.split(x, 2, 2),
    ],
    "copies": lambda x: [
        np.tile(x, 2),
        x.repeat(2, 1),
        np.pad(x, 1),
        np.pad(x, (1, 2), "reflect"),
        np.zeros_like(x, int),
    ],
    "shapes": lambda x: [x.reshape(len(x), -1), x.flatten(), np.moveaxis(x, 0, -1), np.triu(x, 1), x[:, :1].squeeze()],
    "in place": in_place,
    "branch": lambda x: x * float(x.max()) if x.sum() > 0 else x - int(x.argmin()),
    "structure": lambda x: {"a": (x + 1, None), "n": x.shape, "is": isinstance(x, np.ndarray)},
}


def copied(results):
    return [each.copy() for each in results] if isinstance(results, list) else results


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_dtypes_are_numpys(name, both_settings):
    function = FUNCTIONS[name]
    arguments = [ARRAYS[each] for each in inspect.signature(function).parameters]
    fast = sol.optimize(lambda *given: copied(function(*given)))  # A mere view would be left to NumPy.
    with counting() as added:
        assert_close(fast(*arguments), function(*arguments))
    assert added["compiled_calls"] == 1


def test_one_plan_serves_other_batches_numbers_and_weights():
    weights = M.copy()
    fast = sol.optimize(lambda x, rate: np.tanh(x @ weights) * rate, [np.empty((2, 4, 6), "f"), 0.0])
    with counting() as added:
        for batch in (1, 3):
            weights *= 2
            assert_close(fast(X[:batch], batch / 7), np.tanh(X[:batch] @ weights) * (batch / 7))
    assert requests(added) == 0 and sol.explain(fast).networks


def lacking(x):
    return np.linalg.inv(x[:, :, :4] + 9 * np.eye(4, dtype="f")) * np.median(x)


def test_all_that_is_lacking_is_named_at_once():
    with pytest.raises(sol.Error, match=r"inv \(SOL lacks this function\); median"):
        sol.optimize(lacking)(X)


def test_numpy_runs_what_is_lacking(lenient, capsys):
    fast = sol.optimize(lacking)
    with counting() as added:
        assert_close(fast(X), lacking(X))
    assert (added["fallback_ops"], len(warnings_in(capsys))) == (2, 1)
    assert "Operators that NumPy runs" in repr(sol.explain(fast))


def writes_its_argument(x):
    x += 1
    return x * 2


def writes_through_a_view(x):
    y = x * 2
    y[0][:] = 0
    return y


def reuses_a_buffer(x, size):
    buffer, results = np.empty((size, 1, 1, 1), "f"), []
    for value in (1, 2):
        buffer[:] = value
        results.append(x + buffer)
    return results


@pytest.mark.parametrize(
    "function",
    [
        writes_its_argument,
        writes_through_a_view,
        lambda x: reuses_a_buffer(x, 2),
        lambda x: reuses_a_buffer(x, 5000),
        lambda x: np.asarray(x * 2) + 1,
        lambda x: x[x > 0] * 2,
        lambda x: x * 1j,
    ],
)
def test_writes_and_escapes_mean_what_they_do_in_numpy(function, lenient):
    ours, theirs = X.copy(), X.copy()
    result = sol.optimize(function)(ours)
    assert_close((result, ours), (function(theirs), theirs))
    assert ours.flags.writeable and (isinstance(result, list) or result.flags.writeable)


def test_a_step_that_writes_its_argument_runs_once_and_its_example_leaves_nothing():
    def observe(optimize):
        state = {"velocity": np.zeros_like(X), "steps": 0}

        def step(weights, gradient):
            state["steps"] += 1
            state["velocity"] = 0.9 * state["velocity"] + np.tanh(gradient)
            weights -= state["velocity"]

        call, weights = optimize(step), X.copy()
        for _ in range(3):
            call(weights, X)
        return weights, np.asarray(state["velocity"]), state["steps"]

    with counting() as added:
        assert_close(observe(lambda step: sol.optimize(step, [X, X])), observe(lambda step: step))
    assert added["compiled_calls"] == 3


VIEWS = {
    "diagonal": lambda y: np.diagonal(y, 0, 1, 2),
    "slice": lambda y: y[1:, ::2],
    "transpose": lambda y: y.T,
    "reshape": lambda y: y.reshape(-1),
    "copy by reshape": lambda y: y.T.reshape(-1),
    "broadcast": lambda y: np.broadcast_to(y, (2, *y.shape)),
    "windows": lambda y: np.lib.stride_tricks.sliding_window_view(y, 2, 1),
    "bits": lambda y: y.view("i"),
    "plain": np.asarray,
    "scalar": lambda y: y[0, 0, 0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_sees_a_later_write(name, lenient):
    def function(x):
        y = np.abs(x)
        view = VIEWS[name](y)
        before = view + 0
        y *= 2
        return before, view + 0

    assert_close(sol.optimize(function)(X), function(X))


def test_errors_scalars_and_the_order_in_memory_are_numpys(lenient):
    def strict_logarithm(x):
        with np.errstate(invalid="raise"):
            return np.log(x)

    with pytest.raises(FloatingPointError):
        sol.optimize(strict_logarithm)(X)

    def function(x):
        total, turned = x.sum(), np.exp(x.T)
        return np.isscalar(total), np.isscalar(x), isinstance(total, np.floating), turned.ravel("K"), turned.ravel("A")

    assert_close(sol.optimize(function)(X), function(X))


@pytest.mark.parametrize("shuffle", [lambda x: np.random.shuffle(x), lambda x: np.random.default_rng(1).shuffle(x)])
@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_shuffle_loses_no_row(shuffle, lenient):
    def observe(optimize):
        np.random.seed(3)
        call, x = optimize(lambda x: (shuffle(x), x * 2)[1]), X.copy()
        return call(x), call(x), x

    assert_close(observe(sol.optimize), observe(lambda function: function))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_operand_of_another_class_may_take_the_operator_over(lenient):
    from scipy.sparse import csr_array

    def function(x):
        return np.asarray(x[0] * np.matrix(M)), x[0] @ csr_array(M), x[0] + np.ma.array(x[1], mask=x[1] > 0).filled(0)

    assert_close(sol.optimize(function)(X), function(X))


def test_what_the_function_stores_is_a_plain_array_afterwards():
    state = types.SimpleNamespace(history=[])

    def step(x):
        state.loss = (x * x).mean()
        state.history.append(x + 1)

    fast = sol.optimize(step)
    for _ in range(12):
        fast(X)
    assert type(state.loss) is np.float32 and {type(each) for each in state.history} == {np.ndarray}


def test_a_result_has_memory_of_its_own():
    a, b, c = sol.optimize(lambda x: (x.copy(), y := x + 1, y.copy()))(X)
    assert not np.shares_memory(a, X) and not np.shares_memory(b, c)


def test_numpy_raises_its_own_errors():
    with pytest.raises(ValueError, match="broadcast"):
        sol.optimize(lambda x: x + M)(X)
    fast = sol.optimize(lambda x, i: x[i])
    with pytest.raises(IndexError, match="out of bounds"):
        fast(X, np.array([3]))
    assert_close(fast(X, np.array([2])), X[2:])
    assert X.flags.writeable


def test_an_array_that_is_left_behind_keeps_its_value():
    kept, x = [], X.copy()
    fast = sol.optimize(lambda x: (kept.append(x * 2), kept[0] + x)[1])
    fast(x)
    x[:] = 0
    assert_close(fast(x), X * 2)


def test_a_function_that_calls_an_optimized_one_stays_with_numpy_when_pytorch_is_imported(both_settings):
    importlib.import_module("torch")
    inner = sol.optimize(lambda x: np.exp(x) + x)
    with counting() as added:
        assert_close(sol.optimize(lambda x: np.tanh(inner(x)))(X), np.tanh(np.exp(X) + X))
    assert added["compiled_calls"] == 1 and not added["eager_calls"]


@pytest.mark.slow
def test_one_line_quantizes_a_functions_weights(both_settings):
    rng = np.random.default_rng(0)
    first, second, x = (rng.standard_normal(shape, "f") / 8 for shape in ((64, 96), (70, 96), (5, 64)))

    def network(x):
        return np.tanh(x @ first) @ second.T

    sol.config["precision"] = "int8"
    fast = sol.optimize(network)
    for _ in range(2):
        assert 1e-4 < np.linalg.norm(fast(x) - network(x)) / np.linalg.norm(network(x)) < 0.03
        first[...] = first[::-1].copy()
    assert len(sol.explain(fast).quantization[-1].layers) == 2
