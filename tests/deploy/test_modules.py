"""Libraries with several methods, and with a state."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import sol
from c_programs import PROGRAMS, build, run
from harness import Lambda, assert_close, full, warnings_in
from onnx_models import model_of, node

pytestmark = pytest.mark.debian


def gpt2():
    import transformers

    sizes = {"vocab_size": 97, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    import transformers

    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)).eval()


def pretrained_gpt2():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()


def greedy_logits(model, tokens, steps):
    """Without a cache, so that the two ways have nothing in common but the model."""
    logits = []
    for _ in range(steps):
        logits.append(model(tokens, use_cache=False).logits[:, -1])
        tokens = torch.cat([tokens, logits[-1].argmax(-1, keepdim=True)], 1)
    return torch.stack(logits).numpy()


def agrees(method, function, *inputs):
    assert_close(method(*[x.numpy() for x in inputs]), function(*inputs).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("make", [gpt2, llama, full(pretrained_gpt2)])
def test_a_language_model_generates_from_c_at_any_batch(make, tmp_path, capsys):
    import transformers

    model, example = make(), torch.randint(97, (2, 9))
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    options = {"cache": cache, "logits_to_keep": 1}
    methods = {
        "prefill": sol.Method(model, [example], options, vdims=[True, True]),
        "decode": sol.Method(model, [example[:, :1]], options),
    }
    description = json.loads(sol.deploy(methods, name="lm", path=tmp_path).read_text())
    assert not warnings_in(capsys)
    assert cache.get_seq_length() == 0 and not cache.layers[0].keys.any()
    state = {port["name"]: port["shape"] for port in description["state"]}
    assert state["cache.layers.0.keys"] == ["?", *cache.layers[0].keys.shape[1:]]
    stored = safetensors.torch.load_file(tmp_path / "lm.safetensors")
    assert [name for name, x in stored.items() if x.dim() > 1 and name not in dict(model.named_parameters())] == []

    steps, prompts = 6, [torch.randint(97, shape) for shape in ((3, 4), (1, 11), (5, 1), (1, 1), (2, 9))]
    for prompt in prompts:
        prompt.numpy().tofile(tmp_path / "{}-{}.in".format(*prompt.shape))
    program = build(PROGRAMS / "generate.c", tmp_path, "-llm")
    lines = run(program, steps, *(size for prompt in prompts for size in prompt.shape), cwd=tmp_path).splitlines()
    for prompt, line in zip(prompts, lines, strict=True):
        expected = greedy_logits(model, prompt, steps)
        assert list(map(int, line.split())) == expected.argmax(-1).flatten().tolist()
        assert_close(np.fromfile(tmp_path / "{}-{}.out".format(*prompt.shape), "f").reshape(expected.shape), expected)

    loaded, tokens = sol.load(tmp_path), torch.randint(97, (3, 16))
    loaded.prefill(tokens[:, :15].numpy())
    with pytest.raises(sol.Error, match="an index is out of range"):  # The cache has room for one more.
        loaded.prefill(tokens[:, :2].numpy())
    assert_close(loaded.decode(tokens[:, 15:].numpy())[:, 0], greedy_logits(model, tokens, 1)[0])


class Recurrent(nn.Module):
    """It replaces a tuple that follows the batch, and writes two buffers in place that do not."""

    def __init__(self, batch):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(10, 4), nn.LSTMCell(4, 2)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scale", torch.arange(4.0).reshape(2, 2).T)
        self.restart(batch)

    def restart(self, batch):
        self.hidden = (torch.zeros(batch, 2),) * 2

    def step(self, tokens):
        self.calls += 1
        self.scale.mul_(0.5).add_(1)
        self.hidden = self.cell(self.embedding(tokens), self.hidden)
        return self.hidden[0] @ self.scale + self.calls

    def peek(self):
        return self.hidden[1] * self.calls

    def forget(self, share):
        self.hidden = tuple(x * share for x in self.hidden)


def restarted(model, batch):
    model = copy.deepcopy(model)
    model.restart(batch)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_methods_share_a_state_that_each_instance_has_for_itself(device, tmp_path):
    model = Recurrent(2)
    hidden, before = model.hidden, copy.deepcopy(model.state_dict())
    methods = {
        "peek": sol.Method(model.peek),
        "step": sol.Method(model.step, [torch.tensor([1, 2])]),
        "forget": sol.Method(model.forget, [torch.tensor(0.5)]),
    }
    first = sol.load(sol.deploy(methods, path=tmp_path, device=device))
    assert model.hidden is hidden and not hidden[0].any()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert sorted(first.state_names) == ["calls", "hidden.0", "hidden.1", "scale"]

    theirs, tokens = restarted(model, 3), torch.tensor([3, 1, 4])
    agrees(first.step, theirs.step, tokens)
    second, other = first.share(), restarted(model, 1)
    agrees(second.step, other.step, tokens[:1])
    with pytest.raises(sol.Error, match="an index is out of range"):
        first.step([3, 1, 10])
    with pytest.raises(sol.Error, match="the state is for a batch of 3 until it is reset"):
        first.step([3, 1])
    assert first.forget(0.25) is theirs.forget(0.25) is None
    agrees(first.step, theirs.step, tokens)
    agrees(first.peek, theirs.peek)

    first.reset()
    with pytest.raises(sol.Error, match="an index is out of range"):  # A call that fails decides no batch size.
        first.step([10])
    theirs = restarted(model, 70)
    for _ in range(2):
        agrees(first.step, theirs.step, torch.randint(10, (70,)))
    del first
    agrees(second.step, other.step, tokens[1:2])


def test_one_function_may_have_a_state_and_threads_take_turns_with_it(tmp_path):
    model = Lambda(lambda self, x: self.total.add_(x) * 1, total=torch.tensor(100))
    loaded = sol.load(sol.deploy(model, [torch.tensor(1)], name="net", path=tmp_path))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(int, pool.map(loaded, [1] * 200))) == list(range(101, 301))
    loaded.reset()
    assert (loaded(5), model.total) == (105, 100)


def test_running_statistics_are_announced_and_kept(tmp_path, capsys):
    norm = nn.BatchNorm1d(3)

    def normalize(x):
        return nn.functional.batch_norm(x, norm.running_mean, norm.running_var)

    example = [torch.randn(4, 3)]
    methods = {"adapt": sol.Method(lambda x: norm(x), example), "normalize": sol.Method(normalize, example)}
    sol.config["verify"] = True
    loaded = sol.load(sol.deploy(methods, path=tmp_path))
    assert ["adapt has a layer in training mode" in text for text in warnings_in(capsys)] == [True]
    for batch in (5, 2):
        agrees(loaded.adapt, norm, torch.randn(batch, 3) + 2)
        agrees(loaded.normalize, normalize, torch.randn(batch, 3))


def test_what_only_the_first_call_writes_is_a_weight_and_a_shift_keeps_its_order(tmp_path):
    def forward(self, x):
        if self.table is None:
            self.table = torch.zeros(3)
            self.table[1:] = 2
        result = self.older * self.table
        self.older, self.newer = self.newer, x
        return result

    model = Lambda(forward, table=None, older=torch.ones(3), newer=torch.full((3,), 7.0))
    loaded = sol.load(sol.deploy(model, [torch.ones(3)], vdims=[False], path=tmp_path))
    assert sorted(loaded.state_names) == ["newer", "older"]
    for _ in range(4):
        agrees(loaded, model, torch.randn(3))


def test_a_state_that_is_not_zeros_fixes_the_batch(tmp_path, capsys):
    model = Lambda(lambda self, x: self.level.mul_(x) * 1, level=torch.ones(2, 3))
    loaded = sol.load(sol.deploy(model, [torch.ones(2, 3)], path=tmp_path))
    assert "takes only batches of 2, because its code or its state" in warnings_in(capsys)[0]
    with pytest.raises(sol.Error, match=re.escape("takes float32[2, 3], and got float32[4, 3]")):
        loaded(np.ones((4, 3)))


def test_a_size_of_one_gets_a_plan_of_its_own(tmp_path):
    def function(x):
        return x - x.mean(0) if x.shape[0] > 1 else x * 2

    loaded = sol.load(sol.deploy(function, [torch.ones(3, 2)], path=tmp_path))
    for batch in (1, 4):
        agrees(loaded, function, torch.randn(batch, 2))


def growing(self, x):
    self.kept = torch.cat([self.kept, x])
    return self.kept.sum(0)


def replaced_without_a_start(self, x):
    self.last = x * 2 if self.last is None else self.last + x
    return self.last


def computed_at_first(self, x):
    self.last = x * 2 if self.last is None else self.last
    return self.last.add_(x)


def different_at_first(self, x):
    factor, self.last = 2 if self.last is None else 3, True
    return self.kept.add_(x * factor)


def through_a_view(self, x):
    return self.kept.add_(x) + self.row


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (growing, 'it replaces "kept" with a tensor of another shape'),
        (replaced_without_a_start, 'each call replaces "last", which has no initial value'),
        (computed_at_first, 'its first call computes "last"'),
        (different_at_first, "its first call differs from later ones"),
        (through_a_view, 'elements of its state share memory, in "kept" and "row"'),
    ],
)
def test_what_cannot_be_state_is_refused_with_its_reason(forward, reason, tmp_path):
    kept = torch.zeros(2, 3)
    model = Lambda(forward, kept=kept, row=kept[0], last=None)
    with pytest.raises(sol.Error, match=f"Lambda cannot be deployed: {reason}"):
        sol.deploy(model, [torch.ones(2, 3)], path=tmp_path / "out")
    assert model.kept is kept and not kept.any() and not (tmp_path / "out").exists()


def test_any_text_names_a_method_and_equal_weights_are_stored_once(tmp_path):
    weights, x = {"w": np.random.default_rng(0).standard_normal((6, 4), "f")}, np.ones((2, 6), "f")
    names = ['a */ "b"\n#error @NAME@', "reset"]
    methods = {
        name: sol.Method(
            model_of([node("MatMul", "x w", "y"), node(op, "y", "z")], {"x": ["n", 6]}, {"z": None}, weights)
        )
        for name, op in zip(names, ("Relu", "Neg"), strict=True)
    }
    loaded = sol.load(sol.deploy(methods, name="net", path=tmp_path))
    assert list(loaded.methods) == names
    assert_close(loaded.methods[names[0]](x), np.maximum(x @ weights["w"], 0))
    assert_close(loaded.methods["reset"](x=x), -x @ weights["w"])
    assert list(safetensors.torch.load_file(tmp_path / "net.safetensors")) == ["w"]
    program = build("net_example.c", tmp_path, "-lnet", "-std=c99", "-Wextra", "-pedantic")
    assert run(program, cwd=tmp_path).count("output 0 [1, 4]") == 2
    with pytest.raises(TypeError, match="call one of those"):
        loaded(x)
    with pytest.raises(AttributeError, match="unknown method 'rest'; the nearest is 'reset'"):
        loaded.rest(x)


def test_wrong_methods_are_refused_by_their_names(tmp_path):
    method, of_numpy = sol.Method(nn.ReLU(), [torch.ones(2)]), sol.Method(lambda x: np.abs(x), [np.ones(2)])
    faults = [
        ({}, ValueError, "at least one method"),
        (method, TypeError, "needs a name"),
        ({"": method}, TypeError, "a method's name is text that is not empty"),
        ({"a": nn.ReLU()}, TypeError, "the method 'a' is a ReLU; give sol.Method"),
        ({"a b": method, "a-b": method}, sol.Error, '"a b" and "a-b" would both be model_a_b_run in C'),
        ({"a": method, "b": of_numpy}, sol.Error, "'a' is of pytorch and 'b' is of numpy"),
        ({"a": method, "b": sol.Method(torch.relu_, [torch.ones(2)])}, sol.Error, "b cannot .* writes to an input"),
    ]
    for methods, kind, message in faults:
        with pytest.raises(kind, match=message):
            sol.deploy(methods, path=tmp_path / "out")
    with pytest.raises(TypeError, match="each method has its own examples"):
        sol.deploy({"a": method}, [torch.ones(2)], path=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_keras_recurrent_layers_run_from_c_at_any_batch(tmp_path):
    import keras

    first = keras.layers.Bidirectional(keras.layers.LSTM(6, return_sequences=True))
    model = keras.Sequential([keras.Input((None, 4), name="x"), first, keras.layers.LSTM(5), keras.layers.Dense(3)])
    sol.deploy(model, name="net", path=tmp_path, shapes={"x": [2, 7, 4]})
    program = build(PROGRAMS / "sequence.c", tmp_path, "-lnet")
    for batch, length in ((2, 7), (1, 7), (5, 7)):
        x = np.random.default_rng(0).standard_normal((batch, length, 4), "f")
        x.tofile(tmp_path / "sequence.in")
        printed = np.array(run(program, batch, length, cwd=tmp_path).split(), "f")
        assert_close(printed.reshape(batch, 3), model(x).numpy())
