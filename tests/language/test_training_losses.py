"""A language model's loss has its gradient written over its logits, and whatever the caller does gives PyTorch's."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import sol
from harness import assert_same_training, counting, gradients_of

pytestmark = [pytest.mark.usefixtures("gradients", "both_settings"), pytest.mark.drop_in]

WORDS, WIDTH, LENGTH = 2053, 16, 40
WEIGHTS = torch.linspace(0.5, 2, WORDS)
LOSSES = {
    "plain": lambda logits, y: F.cross_entropy(logits.float().view(-1, WORDS), y.view(-1)),
    "ignored, weighted and smoothed": lambda logits, y: F.cross_entropy(
        logits.flatten(0, 1), y.where(y % 3 > 0, 7).flatten(), WEIGHTS, ignore_index=7, label_smoothing=0.1
    ),
    "transposed sum": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, reduction="sum") / y.numel(),
    "unreduced": lambda logits, y: (F.cross_entropy(logits.mT, y, reduction="none") * (y % 2)).mean(),
    "shifted": lambda logits, y: F.cross_entropy(logits[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].flatten()),
    "capped": lambda logits, y: F.cross_entropy((logits / 30).tanh().mul(30).view(-1, WORDS), y.view(-1)),
}


class Writer(nn.Module):
    """It has a bias, and weights that are tied to its embedding."""

    def __init__(self, loss="plain"):
        super().__init__()
        self.embedding, self.mixer, self.head = (
            nn.Embedding(WORDS, WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WORDS),
        )
        self.head.weight, self.loss = self.embedding.weight, LOSSES[loss]

    def forward(self, tokens, returns_logits=True):
        logits = self.head(self.mixer(self.embedding(tokens)).tanh())
        return self.loss(logits, tokens.roll(1, 1)), logits if returns_logits else None


def tokens_for(batch=4):
    return torch.randint(WORDS, (batch, LENGTH))


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_each_kind_of_loss_at_each_size(loss, returns_logits):
    def script(optimize):
        model = optimize(Writer(loss))
        for batch in (4, 2, 5):
            total = model(tokens_for(batch), returns_logits)[0]
            (total * 1024).backward()
            yield total, gradients_of(model)

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["eager_calls"]) == (3, 0)


def keeps_them(loss, logits):
    loss.backward()
    return logits


def keeps_an_array(loss, logits):
    array = logits.detach().view(torch.uint8).numpy()
    del logits
    loss.backward()
    return torch.from_numpy(array).view(torch.bfloat16 if array.shape[-1] == 2 * WORDS else torch.float32)


def changes_them(loss, logits):
    logits.detach().mul_(2)
    loss.backward()
    return logits


def changes_them_behind_autograds_back(loss, logits):
    logits.data.zero_()
    loss.backward()


def changes_them_in_another_plan(loss, logits):
    with torch.no_grad():
        sol.optimize(lambda x: x.mul_(2))(logits.detach())
    loss.backward()
    return logits


def changes_them_through_dlpack(loss, logits):
    torch.from_dlpack(logits.detach()).zero_()
    loss.backward()


def measures_and_saves_them(loss, logits):
    seen = [logits.softmax(-1).amax(-1), logits.topk(2).values, pickle.loads(pickle.dumps(logits.detach()))]
    logits.share_memory_()
    loss.backward()
    return seen, logits


def uses_them_too(loss, logits):
    (loss + logits.float().square().mean()).backward()


def watches_their_gradient(loss, logits):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    del logits
    loss.backward()
    return seen


def asks_for_their_gradient(loss, logits):
    return torch.autograd.grad(loss, logits), logits


def retains_the_graph(loss, logits):
    del logits
    for retains in (True, True, False):
        loss.backward(retain_graph=retains)


CALLERS = [
    keeps_them,
    keeps_an_array,
    changes_them,
    changes_them_behind_autograds_back,
    changes_them_in_another_plan,
    changes_them_through_dlpack,
    measures_and_saves_them,
    uses_them_too,
    watches_their_gradient,
    asks_for_their_gradient,
    retains_the_graph,
]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("caller", CALLERS)
def test_what_the_caller_does_with_the_logits(caller, autocast):
    def script(optimize):
        model, seen = optimize(Writer()), []
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                results = list(model(tokens_for()))
            seen.append(caller(results[0], results.pop()))
        yield seen, gradients_of(model)

    assert_same_training(script, 2e-2 if autocast else 1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("loss", ["plain", "transposed sum"])
def test_dropped_logits_pass_their_memory_to_their_gradient_and_the_next_step(loss, autocast, monkeypatch):
    model, addresses = sol.optimize(Writer(loss)), []
    clone = torch._lazy_clone
    monkeypatch.setattr(torch, "_lazy_clone", lambda tensor: addresses.append(tensor.data_ptr()) or clone(tensor))
    others = []
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            total, logits = model(tokens_for())
        assert logits._version == 0 and logits.untyped_storage().resizable()
        logits.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        like = logits.shape, logits.dtype
        del logits
        total.backward()
        others.append(torch.empty(like[0], dtype=like[1]))  # It would get the address, if that were free.
    assert len(set(addresses[-6:])) == 1


@pytest.mark.cpu_only
def test_logits_that_are_kept_are_copied_only_into_their_gradient(monkeypatch):
    clones, clone = [], torch._lazy_clone
    monkeypatch.setattr(torch, "_lazy_clone", lambda tensor: clones.append(clone(tensor)) or clones[-1])
    total, logits = sol.optimize(Writer())(tokens_for())
    total.backward()
    assert torch._C._is_cow_tensor(clones[-1]) and torch._C._is_cow_tensor(logits)


@pytest.mark.cpu_only
@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "capped"])
def test_a_plan_has_no_second_tensor_of_the_logits_size(loss, returns_logits):
    model = sol.optimize(Writer(loss))
    model(tokens_for(16), returns_logits)[0].backward()
    (network,) = sol.explain(model).networks
    assert network.training_bytes < 1.5 * (16 * LENGTH * WORDS * 4)


@pytest.mark.parametrize("returns_logits", [True, False])
def test_hooks_keep_what_they_are_given(returns_logits):
    def script(optimize):
        model, kept = optimize(Writer()), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append((t, t.clone())) or t, lambda t: t):
            total = model(tokens_for(), returns_logits)[0]
        total.backward()
        checkpoint(model, tokens_for(), returns_logits, use_reentrant=False)[0].backward()
        yield gradients_of(model), all(torch.equal(*pair) for pair in kept)

    assert_same_training(script)


def test_gradients_accumulate_where_they_are():
    def script(optimize):
        model, heard = optimize(Writer()), []
        model.head.weight.register_hook(lambda gradient: heard.append(gradient.clone()))
        model.head.weight.register_post_accumulate_grad_hook(lambda weight: heard.append(weight.grad.clone()))
        model(tokens_for())[0].backward()
        addresses = [gradient.data_ptr() for gradient in gradients_of(model)]
        for _ in range(2):
            model(tokens_for())[0].backward()
            yield gradients_of(model), addresses == [gradient.data_ptr() for gradient in gradients_of(model)]
            model.zero_grad(set_to_none=False)
        yield heard

    assert_same_training(script)


@pytest.mark.slow
def test_the_logits_of_transformers_outlive_the_update():
    def script(optimize):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, **sizes)
        model = optimize(transformers.LlamaForCausalLM(config))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for step in range(4):
            outputs = model(input_ids=(tokens := tokens_for()), labels=tokens, use_cache=False)
            loss, outputs = outputs.loss, outputs if step % 2 else None
            loss.backward()
            optimizer.step()
            yield loss, outputs and outputs.logits, gradients_of(model)
            optimizer.zero_grad()

    assert_same_training(script)
