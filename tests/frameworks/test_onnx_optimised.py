"""Files that ONNX Runtime's optimizers have rewritten, beside ONNX Runtime."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import sol
from harness import assert_close, counting, full, requests
from onnx_models import in_onnx_runtime, plans_for

pytestmark = pytest.mark.slow
SMALL = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def network(kind, name):
    """Without a name, a small one with random weights. Those are large enough for attention to be far from uniform."""
    import transformers

    kind = getattr(transformers, kind)
    if name:
        return kind.from_pretrained(name, dtype=torch.float32)
    model = kind(kind.config_class(**SMALL))
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    return model


def contrib_operators(path):
    nodes = onnx.load(path).graph.node
    return Counter(each.op_type for each in nodes if each.domain == "com.microsoft")


def saved_by_onnx_runtime(path):
    """After its graph optimizer has run at the extended level."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("extended.onnx"))
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


def sentences():
    for batch, length in (2, 9), (1, 40), (3, 1), (4, 17):
        ids = np.random.default_rng(0).integers(100, 600, (batch, length))
        mask = np.arange(length) < length - 3 * np.arange(batch)[:, None] % length
        yield ids, mask.astype("i8"), ids % 2


@pytest.mark.parametrize("name", [None, full("google-bert/bert-base-uncased")])
def test_bert_from_the_transformer_optimizer(name, tmp_path):
    from onnx_transformers import export_bert, fuse

    bert = network("BertModel", name)
    path, layers = fuse(export_bert(bert, tmp_path / "m.onnx"), bert.config), bert.config.num_hidden_layers
    fused = {"EmbedLayerNormalization": 1, "Attention": layers, "BiasGelu": layers}
    assert contrib_operators(path) == fused | {"SkipLayerNormalization": 2 * layers}
    assert plans_for(path, sentences()) == 1


@pytest.mark.parametrize("name", [None, full("openai-community/gpt2")])
def test_gpt2_from_the_transformer_optimizer_decodes(name, tmp_path):
    from onnx_transformers import export_gpt2, fuse

    gpt2 = network("GPT2LMHeadModel", name)
    config = gpt2.config
    path, layers = fuse(export_gpt2(gpt2, tmp_path / "m.onnx"), config), config.n_layer
    fused = {"EmbedLayerNormalization": 1, "Attention": layers, "FastGelu": layers}
    assert contrib_operators(path) == fused | {"SkipLayerNormalization": 2 * layers}

    ours, theirs = sol.optimize(path), in_onnx_runtime(path)
    ids = np.random.default_rng(0).integers(100, 600, (2, 12))
    pasts = [np.zeros((2, 2, config.n_head, 0, config.n_embd // config.n_head), "f")] * layers
    with counting() as added:
        for start, end in (0, 6), (6, 7), (7, 8), (8, 12):
            positions = np.tile(np.arange(start, end), (2, 1))
            inputs = ids[:, start:end], positions, np.ones((2, end), "i8"), *pasts
            logits, *pasts = results = ours(*inputs)
            assert_close(results, theirs(*inputs))
    assert requests(added) == 2  # The empty past has a plan of its own.
    assert_close(logits, gpt2(torch.from_numpy(ids)).logits[:, 8:].numpy())


def test_bert_from_the_graph_optimizer(tmp_path):
    from onnx_transformers import export_bert

    path = saved_by_onnx_runtime(export_bert(network("BertModel", None), tmp_path / "m.onnx"))
    assert {"BiasGelu", "FusedMatMul"} <= set(contrib_operators(path))
    assert plans_for(path, sentences()) == 1


def test_a_classifier_from_the_graph_optimizer(tmp_path):
    nn = torch.nn
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2), nn.SiLU()
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 16), nn.LeakyReLU(0.2), nn.Linear(16, 4)).eval()
    how = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model, (torch.randn(2, 3, 9, 9),), tmp_path / "m.onnx", **how)
    path = saved_by_onnx_runtime(tmp_path / "m.onnx")
    assert {"FusedConv", "FusedGemm", "QuickGelu"} <= set(contrib_operators(path))
    assert plans_for(path, [[torch.randn(batch, 3, 9, 9).numpy()] for batch in (2, 1, 5)]) == 1
