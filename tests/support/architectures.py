"""Draws architectures from timm and transformers, with random weights. As a script, it runs a sweep over a draw."""

import argparse
import collections
import contextlib
import io
import itertools
import random
import re
import sys
import warnings

import timm
import torch
import transformers
from transformers.models.auto import modeling_auto

import sol
from harness import assert_matches, counting

MOST_PARAMETERS = 60e6
SMALL = {
    "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size": 64,
    "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size": 96,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_kv": 16,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": 2,
}
TEXT = [
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
]


def with_real_statistics(model, *inputs):
    """With the initial statistics and scales, activations fade to nothing or skip whole blocks, and hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-3 and "bias" not in name:
            parameter.normal_(0, 0.1)
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for module in norms:
        module.train().momentum = 1.0
    if norms:
        model(*inputs)
    return model.eval()


def small_enough(build):
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build().parameters()) > MOST_PARAMETERS:
            raise ValueError("too large")
    return build()


def from_timm(family):
    names = timm.list_models(module=family)
    for name in random.Random(family).sample(names, min(len(names), 6)):
        with contextlib.suppress(ValueError):
            model = small_enough(lambda name=name: timm.create_model(name))
            size = model.pretrained_cfg.get("input_size", (3, 224, 224))
            calls = [((torch.randn(batch, *size),), {}) for batch in (1, 2)]
            return with_real_statistics(model, torch.randn(4, *size)), calls
    raise ValueError("too large")


def from_transformers(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    defaults = config_class().to_dict()
    config = config_class(
        **{n: size for names, size in SMALL.items() for n in names.split() if type(defaults.get(n)) is int}
    )
    model_class = getattr(transformers, next(mapping[kind] for mapping in TEXT[::-1] if kind in mapping))
    calls = []
    for batch, length in ((2, 12), (3, 17)):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[0, -3:] = 0
        inputs = {"input_ids": torch.randint(5, 200, (batch, length)), "attention_mask": mask}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.randint(5, 200, (batch, 5))
        calls.append(((), inputs))
    return small_enough(lambda: model_class(config)).eval(), calls


def candidates(seed):
    """An order for each library. A later draw with the same seed can start where an earlier one ended."""
    rng = random.Random(seed)
    vision, text = sorted(timm.list_modules()), sorted({kind for mapping in TEXT for kind in mapping})
    return [f"timm/{name}" for name in rng.sample(vision, len(vision))], [
        f"transformers/{name}" for name in rng.sample(text, len(text))
    ]


def tensors_of(result):
    """Looks inside caches too."""
    if torch.is_tensor(result):
        return [result]
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, (list, tuple)) else ()
    if isinstance(result, (transformers.Cache, transformers.cache_utils.CacheLayerMixin)):
        parts = vars(result).values()
    return [tensor for part in parts for tensor in tensors_of(part)]


def outcome(name):
    """None if PyTorch itself cannot run a small form of it on plain inputs."""
    library, _, family = name.partition("/")
    torch.manual_seed(0)
    try:
        model, calls = (from_timm if library == "timm" else from_transformers)(family)
        expected = [tensors_of(model(*args, **kwargs)) for args, kwargs in calls]
    except Exception:
        return None
    log = io.StringIO()
    try:
        with counting() as added, contextlib.redirect_stderr(log):
            fast = sol.optimize(model)
            results = [tensors_of(fast(*args, **kwargs)) for args, kwargs in calls]
        assert_matches(results, expected, 1e-3)
    except Exception as error:
        return f"WRONG: {error!r}"
    if added["eager_calls"] or added["fallback_ops"] or sol.explain(fast).refusals:
        return "fallback: " + "; ".join(re.findall("warning: (.*)", log.getvalue()) or sol.explain(fast).refusals)
    return "compiled"


def sweep(seed, count, starts=(0, 0)):
    """Yields the names and outcomes of `count` architectures, half from each library's order, from `starts` on."""
    for names, start in zip(candidates(seed), starts, strict=True):
        usable = ((name, found) for name in names[start:] if (found := outcome(name)) is not None)
        yield from itertools.islice(usable, count // 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm/resnet or transformers/gpt2, in place of a draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument(
        "--after", nargs=2, type=int, default=(0, 0), help="how many of each library's order to pass over"
    )
    options = parser.parse_args()
    sol.config["verify"] = sol.config["autotuning"] = False
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    totals = collections.Counter()
    with torch.no_grad():
        named = ((name, outcome(name)) for name in options.names)
        for name, found in named if options.names else sweep(options.seed, options.count, options.after):
            print(name, found, flush=True)
            totals[str(found).partition(":")[0]] += 1
    print(dict(totals))
    sys.exit(totals["WRONG"] > 0)


if __name__ == "__main__":
    main()
