"""A KV cache that plans append to in place must look to all other code as PyTorch's does."""

import copy
import dataclasses
import itertools
import pickle
import random

import pytest
import torch
import transformers

import sol
from harness import assert_matches, counting, requests
from language_models import language_model, random_prompts
from sol.pytorch.base.cache_tensor import CacheTensor

pytestmark = pytest.mark.drop_in


@dataclasses.dataclass
class Memory:
    keys: torch.Tensor


def attend(x, memory):
    memory.keys = torch.cat([memory.keys, x], -2)
    return torch.nn.functional.scaled_dot_product_attention(x, memory.keys, memory.keys)


def attend_in_window(x, memory):
    result = attend(x, memory)
    memory.keys = memory.keys[:, :, -5:, :]
    return result


def rows(count=1):
    return torch.randn(2, 2, count, 16)


def started(function=attend):
    fast, ours = sol.optimize(function), Memory(rows(3))
    theirs = copy.deepcopy(ours)

    def step(a=ours, b=theirs, count=1):
        x = rows(count)
        assert_matches(fast(x, a), function(x, b))

    for _ in range(4):
        step()
    return ours, theirs, step


def address_of(memory):
    assert type(memory.keys) is CacheTensor and memory.keys.is_deferred()
    return memory.keys.buffer.values.data_ptr()


@pytest.mark.parametrize("function", [attend, attend_in_window])
def test_rows_are_appended_in_place_and_the_buffer_grows(function):
    ours, theirs, step = started(function)
    addresses = []
    with counting() as added:
        for _ in range(150):
            step()
            addresses.append(address_of(ours))
    assert 1 <= sum(a != b for a, b in itertools.pairwise(addresses)) <= 3
    assert requests(added) == 0
    assert (ours.keys.shape, ours.keys.stride()) == (theirs.keys.shape, theirs.keys.stride())
    assert torch.equal(ours.keys, theirs.keys) and ours.keys.stride() == theirs.keys.stride()


def test_rows_that_are_cut_off_are_overwritten_only_if_nothing_shows_them():
    ours, theirs, step = started()
    for memory in (ours, theirs):
        memory.keys = memory.keys[..., :-2, :]
    step()  # A slice is another kind of argument, whose first call is recorded.
    before = address_of(ours)
    for memory in (ours, theirs):
        memory.keys = memory.keys[..., :-2, :]
    step()
    assert address_of(ours) == before
    kept = ours.keys, theirs.keys
    for memory in (ours, theirs):
        memory.keys = memory.keys[..., :-2, :]
    step()
    assert torch.equal(*kept) and torch.equal(ours.keys, theirs.keys)


def write_through_a_slice(memory):
    memory.keys[:, :, 1:3, :].mul_(2)


def write_to_an_item(memory):
    memory.keys[0, 1] = 3


def write_under_a_slice(memory):
    whole, memory.keys = memory.keys, memory.keys[..., 1:, :]
    whole.neg_()


def reorder(memory):
    memory.keys = memory.keys.index_select(0, torch.tensor([1, 1]))


def crop(memory):
    memory.keys = memory.keys[..., : max(memory.keys.shape[-2] - 2, 1), :]


def copy_deeply(memory):
    memory.keys = copy.deepcopy(memory.keys)


def pickle_it(memory):
    memory.keys = pickle.loads(pickle.dumps(memory.keys))


@pytest.mark.parametrize("seed", range(2))
def test_whatever_else_is_done_to_a_cache(seed):
    """Some of the copies share a past, and then go on in their own ways."""
    ours, theirs, step = started()
    pairs, order = [(ours, theirs)], random.Random(seed)
    changes = [write_through_a_slice, write_to_an_item, write_under_a_slice, reorder, crop, copy_deeply, pickle_it]
    for _ in range(150):
        a, b = order.choice(pairs)
        if (draw := order.random()) < 0.1:
            pairs.append((copy.copy(a), copy.copy(b)))
        elif draw < 0.4:
            change = order.choice(changes)
            change(a), change(b)
        else:
            step(a, b, order.choice([1, 1, 3]))
    assert all(torch.equal(a.keys, b.keys) for a, b in pairs)


@pytest.mark.usefixtures("lenient")
@pytest.mark.cpu_only  # A GPU reports a bad index in a later call.
def test_a_call_that_fails_leaves_the_cache_as_it_was():
    def model(x, memory, index):
        before = x[:, :, index]
        return attend(x, memory) + before

    fast, memory = sol.optimize(model), Memory(rows(3))
    for _ in range(4):
        fast(rows(), memory, torch.tensor([0], device="cpu"))
    keys, expected = memory.keys, memory.keys.copy_of_values()
    with pytest.raises(IndexError):
        fast(rows(), memory, torch.tensor([7], device="cpu"))
    assert torch.equal(memory.keys, expected) and torch.equal(keys, expected)


def test_a_call_like_the_last_still_has_its_arguments_checked():
    @dataclasses.dataclass
    class Scaled(Memory):
        factor: float = 1
        twin: torch.Tensor | None = None

    def model(x, memory):
        return attend(x, memory) * memory.factor + (memory.twin is x)

    fast, ours = sol.optimize(model), Scaled(rows(3))
    theirs = copy.deepcopy(ours)
    for factor, is_twin in [(2.0, False)] * 4 + [(3.0, False)] + [(3.0, True)] * 4 + [(3.0, False), (True, False)]:
        x = rows()
        ours.factor = theirs.factor = factor
        ours.twin = theirs.twin = x if is_twin else rows()
        assert_matches(fast(x, ours), model(x, theirs))


def check_tokens(model, prompts, **options):
    """Returns the requests for each prompt."""
    fast, made = sol.optimize(model), []
    for prompt in prompts:
        with counting() as added:
            tokens = fast.generate(**prompt, max_new_tokens=14, **options)
        assert torch.equal(tokens, model.generate(**prompt, max_new_tokens=14, **options))
        assert (added["eager_calls"], added["fallback_ops"]) == (0, 0)
        made.append(requests(added))
    return made


@pytest.mark.slow
def test_several_turns_share_a_cache(both_settings):
    model = language_model("llama")
    fast, text, options = sol.optimize(model), torch.randint(2, 300, (1, 250)), {"max_new_tokens": 9}
    ours, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    for length in (4, 20, 7):
        made = fast.generate(text, cache=ours, **options)
        assert torch.equal(made, model.generate(text, cache=theirs, **options))
        assert type(ours.layers[0].keys) is CacheTensor and ours.layers[0].keys.is_deferred()
        text = torch.cat([made, torch.randint(2, 300, (1, length))], 1)
    assert_matches(ours.layers[1].values.clone(), theirs.layers[1].values)


@pytest.mark.slow
def test_a_sliding_window_with_padding_and_beams():
    prompts = [*random_prompts(batch=2, padded=True)]
    assert check_tokens(language_model("gemma"), prompts, num_beams=2)[2:] == [0, 0]


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "qwen", "gemma", "phi", "experts", "batched-experts"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}])
def test_each_family(name, options, both_settings):
    check_tokens(language_model(name), random_prompts(batch=3, padded=True), **options)


@pytest.mark.full
@pytest.mark.parametrize("has_assistant", [False, True])
def test_speculation_needs_no_plan_for_each_count(has_assistant, both_settings):
    """Prompts have two plans. Later calls have three, each of which is recorded for a whole cache and a cropped one."""
    options = {"assistant_model": language_model("llama")} if has_assistant else {"prompt_lookup_num_tokens": 10}
    prompts = [{"input_ids": torch.randint(2, 5, (1, length))} for length in range(10, 30)]
    assert sum(check_tokens(language_model("llama"), prompts, **options)) <= 2 + 3 * 2
    check_tokens(language_model("gemma"), prompts[:4], **options)


def test_native_code_never_gets_a_null_address():
    ours, theirs, step = started()
    try:
        capsule = torch.utils.dlpack.to_dlpack(ours.keys)
    except RuntimeError as error:
        assert "Cannot access data pointer" in str(error)
    else:  # PyTorch 2.6 exports a view, which copies the rows out.
        exported = torch.from_dlpack(capsule)
        assert exported.data_ptr() and torch.equal(exported, theirs.keys)
    step()
    assert torch.equal(torch.from_dlpack(ours.keys), theirs.keys)


@pytest.mark.slow
@pytest.mark.not_emulated  # transformers asks the card for its bandwidth.
def test_a_router_that_is_left_to_pytorch_needs_no_plan_for_each_length():
    """It writes a mask and then reshapes it, which is the same whether or not that makes a copy."""
    model, tokens = language_model("deepseek"), torch.randint(2, 300, (1, 9))
    sol.config["strict"] = False
    with counting() as added:
        ours = sol.optimize(model).generate(tokens, max_new_tokens=20)
    assert torch.equal(ours, model.generate(tokens, max_new_tokens=20))
    assert added["compiled_calls"] == 20
