"""Objects among the arguments, of which the KV cache is the one that matters."""

import collections
import dataclasses

import pytest
import torch
import transformers

import sol
from harness import assert_matches, counting, requests
from language_models import CONFIGS, random_prompts

pytestmark = pytest.mark.drop_in


@dataclasses.dataclass(slots=True)
class Stream:
    history: list
    position: int = 1
    total: torch.Tensor | None = None


def step(x, stream):
    stream.history[:] = [torch.cat([*stream.history, x + stream.position], 1)]
    stream.position += x.shape[1]
    stream.total = stream.history[0].sum(1)
    return collections.OrderedDict(stream=stream, copy=Stream(stream.history, stream.position), length=x.shape[1])


def test_changes_to_an_argument_are_made_again():
    fast, ours, theirs, made = sol.optimize(step), Stream([]), Stream([]), []
    for length in (2, 1, 3, 2, 5, 1, 4):
        x = torch.randn(2, length, 3)
        with counting() as added:
            result = fast(x, ours)
        made.append(requests(added))
        expected = step(x, theirs)
        assert_matches(dataclasses.astuple(ours), dataclasses.astuple(theirs))
        assert_matches((result["length"], result["copy"].position), (expected["length"], expected["copy"].position))
        assert result["stream"] is ours
        assert result["copy"].history is ours.history
    assert made[3:] == [0, 0, 0, 0]


def test_an_integer_becomes_variable_once_it_has_changed():
    def model(x, start):
        return x[:, start : start + 2] * start

    fast, x = sol.optimize(model), torch.randn(2, 12)
    with counting() as added:
        for start in (1, 2, 3, 7, 10):
            assert_matches(fast(x, start), model(x, start))
    assert requests(added) == 2
    for start in (0, -4, 11, 2**40):
        assert_matches(fast(x, start), model(x, start))


def check_generation(model, prompts, compiles, **options):
    fast, made = sol.optimize(model.eval()), []
    for prompt in prompts:
        with counting() as added:
            tokens = fast.generate(**prompt, max_new_tokens=12, **options)
        assert torch.equal(tokens, model.generate(**prompt, max_new_tokens=12, **options))
        assert (added["eager_calls"], added["fallback_ops"]) == (0, 0)
        assert added["compiled_calls"] >= tokens.shape[1] - prompt["input_ids"].shape[1] > 0
        made.append(requests(added))
    assert made == [compiles] + [0] * (len(made) - 1)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_one_plan_for_prompts_and_one_for_tokens(name):
    check_generation(transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()), random_prompts(), 2)


def test_padded_batches_and_beams():
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]())
    check_generation(model, random_prompts(batch=3, padded=True), 2, num_beams=2)


def test_an_encoder_runs_compiled_too():
    config = transformers.T5Config(vocab_size=300, d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0)
    model, prompt = transformers.T5ForConditionalGeneration(config).eval(), next(random_prompts())
    fast = sol.optimize(model)
    assert torch.equal(fast.generate(**prompt, max_new_tokens=4), model.generate(**prompt, max_new_tokens=4))
    assert "T5Stack" in {network.name for network in sol.explain(fast).networks}


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is", "Once upon a time, in a land far away, there", "Two and"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    check_generation(model, [tokenizer(text, return_tensors="pt") for text in texts], 2, do_sample=False)


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("text-generation", "openai-community/gpt2", {"do_sample": False, "max_new_tokens": 8}),
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}),
    ],
)
def test_a_pipeline(task, name, options):
    plain = transformers.pipeline(task, name)
    fast = transformers.pipeline(task, sol.optimize(plain.model), tokenizer=plain.tokenizer)
    for text in ("This compiler is a delight", "It was neither quick nor right, and I gave up"):
        with counting() as added:
            (answer,) = fast(text, **options)
        assert answer == pytest.approx(plain(text, **options)[0], abs=1e-5)
        assert (added["compiled_calls"] > 0, added["eager_calls"]) == (True, 0)


@pytest.mark.slow
def test_a_static_cache_needs_no_more_plans_for_longer_prompts(both_settings):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]()).eval()
    fast, options = (
        sol.optimize(model),
        {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True},
    )
    with counting() as added:
        for length in (3, 5, 9, 14):
            prompt = torch.randint(3, 300, (2, length))
            assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
    assert (added["compiled_calls"], added["eager_calls"], requests(added)) == (12, 0, 4)
