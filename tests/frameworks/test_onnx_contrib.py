"""ONNX Runtime's own operators, beside its CPU kernels. Those that have none are written out in operators that do.

A test puts many nodes into one model, since it is the compiles that take time.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

import sol
from harness import assert_close, counting, requests
from onnx_models import in_onnx_runtime, model_of

# Batch, new tokens and past tokens.
SIZES = [(2, 5, 3), (3, 1, 9), (1, 7, 2), (4, 3, 3)]
LOWEST = float(np.finfo("f").min)


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def integers(limit, *shape, dtype="i4"):
    return np.random.default_rng(shape).integers(0, limit, shape).astype(dtype)


def _names(text):
    return ["" if name == "-" else name for name in text.split()]


def standard(op, inputs, outputs, **attributes):
    """A dash is an input or an output that is left out."""
    return helper.make_node(op, _names(inputs), _names(outputs), **attributes)


def contrib(op, inputs, outputs, **attributes):
    return standard(op, inputs, outputs, domain="com.microsoft", **attributes)


def _port(name):
    """ONNX Runtime infers the type of any output but MultiHeadAttention's scores."""
    if name == "scores":
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    return helper.make_empty_tensor_value_info(name)


def model_for(nodes, calls, weights):
    """A size is open if it differs between the calls. The outputs are the values that no node reads."""
    inputs = {}
    for name, x in calls[0].items():
        sizes = zip(*(call[name].shape for call in calls), strict=True)
        inputs[name] = (x.dtype, [seen[0] if len(set(seen)) == 1 else f"size{seen}" for seen in sizes])
    model = model_of(nodes, inputs, {}, weights, opset=21)
    read = {name for each in nodes for name in each.input}
    outputs = [name for each in nodes for name in each.output if name and name not in read]
    model.graph.output.extend(_port(name) for name in outputs)
    return model


def assert_like_onnx_runtime(nodes, inputs_at, weights=None, *, sizes=SIZES, written_out=None, plans=1, share=1e-4):
    calls = [inputs_at(*each) for each in sizes]
    model = model_for(nodes, calls, weights)
    ours, theirs = sol.optimize(model), in_onnx_runtime(model_for(written_out or nodes, calls, weights))
    with counting() as added:
        for call in calls:
            assert_close(ours(**call), theirs(*call.values()), share)
    assert requests(added) == plans
    return ours


def attention_kernels(fast):
    return sum("attention" in kernel.operators.split() for kernel in sol.explain(fast).networks[0].kernels)


def lengths(batch, longest, shortest=1):
    return (shortest + integers(longest - shortest + 1, batch)).astype("i4")


def right_padded(batch, length):
    return (np.arange(length) < lengths(batch, length)[:, None]).astype("i4")


def test_activations():
    nodes = [
        contrib("Gelu", "x", "y0"),
        contrib("BiasGelu", "x bias", "y1"),
        contrib("FastGelu", "x", "y2"),
        contrib("FastGelu", "x bias", "y3"),
        contrib("QuickGelu", "x", "y4"),
        contrib("QuickGelu", "x", "y5", alpha=1.0),
    ]
    assert_like_onnx_runtime(nodes, lambda b, s, _: {"x": floats(b, s, 8)}, {"bias": floats(8)})


def test_layer_norms():
    def inputs(b, s, _):
        return {"x": floats(b, s, 8), "skip": floats(b, s, 8) ** 2, "shared": floats(s, 8)}

    nodes = [
        contrib("SkipLayerNormalization", "x skip gamma beta bias", "y0 mean0 inverse0 sum0", epsilon=0.1),
        contrib("SkipLayerNormalization", "x shared gamma", "y1"),
        contrib("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y2 mean2 inverse2 sum2", epsilon=0.1),
        contrib("SkipSimplifiedLayerNormalization", "x skip gamma", "y3 - - sum3", epsilon=1e-6),
        standard("SimplifiedLayerNormalization", "x gamma", "y4 inverse4", epsilon=0.1, stash_type=1),
    ]
    assert_like_onnx_runtime(nodes, inputs, {"gamma": floats(8), "beta": floats(8) ** 2, "bias": floats(8) ** 3})


def test_embeddings():
    def inputs(b, s, _):
        ids = {"ids": integers(30, b, s), "kinds": integers(2, b, s), "places": integers(9, b, s)}
        return ids | {"mask": right_padded(b, s)}

    weights = {"words": floats(30, 8), "positions": floats(9, 8), "segments": floats(2, 8)}
    weights |= {"gamma": floats(8), "beta": floats(8) ** 2}
    tables = list(weights)
    weights |= {f"{name}_codes": integers(256, *weights[name].shape, dtype="u1") for name in tables}
    weights |= {f"{name}_scale": np.float32(0.01 * (i + 1)) for i, name in enumerate(tables)}
    weights |= {f"{name}_zero": np.uint8(120 + i) for i, name in enumerate(tables)}
    codes, scales, zeros = (" ".join(f"{name}_{part}" for name in tables) for part in ("codes", "scale", "zero"))
    nodes = [
        contrib("EmbedLayerNormalization", "ids kinds words positions segments gamma beta mask", "y0 n0 sum0"),
        contrib("EmbedLayerNormalization", "ids - words positions - gamma beta - places", "y1 n1", epsilon=0.1),
        contrib("QEmbedLayerNormalization", f"ids kinds {codes} mask {scales} {zeros}", "y2 n2", epsilon=1e-5),
    ]
    assert_like_onnx_runtime(nodes, inputs, weights)


def test_matmuls():
    def inputs(b, s, _):
        return {"x": floats(b, s, 8), "rows": floats(s, 8), "shorts": integers(9999, s, 8, dtype="i2")}

    nodes = [
        contrib("FusedMatMul", "x x", "y0", transB=1, alpha=0.3),
        contrib("TransposeMatMul", "x x", "y1", transA=1),
        contrib("FusedMatMul", "x x", "y2", transBatchA=1, transBatchB=1, transB=1),
        contrib("FusedGemm", "rows w bias", "y3", activation="Relu", alpha=0.5, beta=2.0),
        contrib("FusedGemm", "rows rows", "y4", activation="LeakyRelu", activation_alpha=0.3, transB=1),
        contrib("FusedGemm", "rows w", "y5", activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
        contrib("MatMulBnb4", "x nibbles scales", "y6", K=8, N=6, block_size=16, quant_type=0),
        contrib("MatMulBnb4", "x nibbles scales", "y7", K=8, N=6, block_size=16, quant_type=1),
        contrib("MatMulInteger16", "shorts factors", "y8"),
    ]
    weights = {"w": floats(8, 6), "bias": floats(6), "factors": integers(9999, 8, 3, dtype="i2") - 5000}
    weights |= {"nibbles": np.arange(0, 240, 10, dtype="u1") + np.arange(24, dtype="u1") % 2, "scales": floats(3)}
    assert_like_onnx_runtime(nodes, inputs, weights)


def test_convolutions():
    def inputs(b, _, __):
        return {"x": floats(b, 3, 6, 5), "z": floats(b, 4, 6, 5), "codes": integers(256, b, 6, 5, 3, dtype="u1")}

    same = {"pads": [1] * 4}
    nodes = [
        contrib("FusedConv", "x w bias z", "y0", activation="Relu", **same),
        contrib("FusedConv", "x w", "y1", activation="Clip", activation_params=[-0.5, 2.0], strides=[2, 1]),
        contrib("FusedConv", "x w", "y2", activation="HardSigmoid", activation_params=[0.3, 0.4], strides=[2, 1]),
        contrib("FusedConv", "x w", "y3", activation="LeakyRelu", activation_params=[0.3], strides=[2, 1]),
        contrib("NhwcMaxPool", "codes", "y4", kernel_shape=[3, 2], strides=[2, 1]),
        contrib("QLinearConv", "codes scale zero filters scale none step zero", "y5", channels_last=1, **same),
    ]
    weights = {"w": floats(4, 3, 3, 3), "bias": floats(4), "filters": integers(50, 4, 3, 3, 3, dtype="i1") - 25}
    weights |= {"scale": np.float32(0.02), "step": np.float32(0.0371), "zero": np.uint8(128), "none": np.int8(0)}
    assert_like_onnx_runtime(nodes, inputs, weights)


def test_older_names_of_standard_operators():
    def inputs(b, s, _):
        return {"x": floats(b, 2, 4, 5), "grid": floats(b, s, 3, 2), "index": integers(b, s, 1)}

    nodes = [
        contrib("Trilu", "x k", "y0", upper=0),
        contrib("GridSample", "x grid", "y1", mode="bilinear", padding_mode="border", align_corners=1),
        contrib("GatherND", "x index", "y2"),
    ]
    assert_like_onnx_runtime(nodes, inputs, {"k": np.int64(1)})


def test_recurrent_layers_with_state():
    def inputs(b, s, _):
        tokens = {"x": floats(b, s, 8) / 3, "decay": -(floats(b, s, 2) ** 2), "beta": np.cos(floats(b, s, 2)) ** 2}
        return tokens | {"state": floats(b, 2, 4, 4), "signal": floats(b, 8, s), "history": floats(b, 8, 3)}

    nodes = [
        contrib("LinearAttention", "x x x state decay beta", "y0 state0", q_num_heads=2, kv_num_heads=2),
        contrib("CausalConvWithState", "signal w bias history", "y1 state1", ndim=1, activation="silu"),
    ]
    assert_like_onnx_runtime(nodes, inputs, {"w": floats(8, 1, 4), "bias": floats(8)})


def test_operators_of_diffusion_models():
    def inputs(b, s, _):
        return {"x": floats(b, s, 3, 8), "skip": floats(b, 8), "other": floats(b, s, 3, 8) ** 2}

    nodes = [
        contrib("GroupNorm", "x gamma beta", "y0", groups=2, activation=1),
        contrib("SkipGroupNorm", "x gamma beta skip bias", "y1 sum1", groups=4, activation=0, epsilon=0.1),
        contrib("NhwcConv", "x w bias", "y2", pads=[1, 0, 1, 0]),
        contrib("BiasAdd", "x bias other", "y3"),
        contrib("BiasSplitGelu", "x bias", "y4"),
        contrib("GemmFastGelu", "x matrix bias", "y5"),
        contrib("BiasSoftmax", "x skip", "y6", axis=3, is_inner_broadcast=1),
        contrib("BiasSoftmax", "x plane", "y7", axis=3, is_inner_broadcast=0),
    ]
    first, last = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
    written_out = [
        standard("Transpose", "x", "image", **first),
        standard("GroupNormalization", "image gamma beta", "normal", num_groups=2),
        contrib("QuickGelu", "normal", "active", alpha=1.0),
        standard("Transpose", "active", "y0", **last),
        standard("Unsqueeze", "skip pixel_axes", "spread"),
        standard("Sum", "x spread bias", "sum"),
        standard("Transpose", "sum", "sum_image", **first),
        standard("GroupNormalization", "sum_image gamma beta", "sum_normal", num_groups=4, epsilon=0.1),
        standard("Transpose", "sum_normal", "y1", **last),
        standard("Identity", "sum", "sum1"),
        standard("Transpose", "w", "filters", **first),
        standard("Conv", "image filters bias", "convolved", pads=[1, 0, 1, 0]),
        standard("Transpose", "convolved", "y2", **last),
        standard("Sum", "x bias other", "y3"),
        standard("Add", "x bias", "biased"),
        standard("Split", "biased", "left right", axis=3, num_outputs=2),
        standard("Gelu", "right", "gate"),
        standard("Mul", "left gate", "y4"),
        standard("MatMul", "x matrix", "projected"),
        contrib("FastGelu", "projected bias", "y5"),
        standard("Add", "x spread", "inner"),
        standard("Softmax", "inner", "y6"),
        standard("Add", "x plane", "outer"),
        standard("Softmax", "outer", "y7"),
    ]
    weights = {"gamma": floats(8), "beta": floats(8) ** 2, "bias": floats(8) ** 3, "w": floats(8, 3, 2, 8)}
    weights |= {"matrix": floats(8, 8), "plane": floats(3, 8), "pixel_axes": np.array([1, 2])}
    assert_like_onnx_runtime(nodes, inputs, weights, written_out=written_out)


def test_mixtures_of_experts():
    gated = {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
    nodes = [
        contrib("MoE", "x logits up up_bias down down_bias", "y0", k=2, activation_type="gelu"),
        contrib("MoE", "x logits up - down", "y1", k=2, activation_type="silu", normalize_routing_weights=1),
        contrib("MoE", "x logits fused - down", "y2", k=1, activation_type="swiglu", **gated),
    ]
    weights = {"up": floats(4, 6, 8), "up_bias": floats(4, 6), "fused": floats(4, 12, 8)}
    weights |= {"down": floats(4, 8, 6), "down_bias": floats(4, 8)}
    assert_like_onnx_runtime(nodes, lambda b, s, _: {"x": floats(b, s, 8), "logits": floats(b * s, 4)}, weights)


def test_experts_take_their_gates_from_one_half():
    def layer(weights, fusion):
        return [contrib("MoE", f"x logits {weights} - down", "y", k=2, activation_type="swiglu", swiglu_fusion=fusion)]

    def inputs(b, s, _):
        return {"x": floats(b * s, 8), "logits": floats(b * s, 4)}

    pairs = floats(4, 6, 2, 8)
    weights = {"interleaved": pairs.reshape(4, 12, 8), "halves": pairs.swapaxes(1, 2).reshape(4, 12, 8)}
    weights["down"] = floats(4, 8, 6)
    assert_like_onnx_runtime(layer("halves", 2), inputs, weights, written_out=layer("interleaved", 1))


PROJECTION = {"w": floats(8, 24) / 2, "bias": floats(24)}


def test_attention_takes_each_form_of_mask():
    def inputs(b, s, _):
        ends = lengths(b, s)
        vectors = {"ends": ends, "spans": np.concatenate([ends, ends // 2])}
        masks = {"mask": right_padded(b, s), "square": integers(2, b, s, s) | np.eye(s, dtype="i4")}
        return {"x": floats(b, s, 8), "column": np.zeros((b, 1), "i4"), "added": floats(1, 2, s, s)} | vectors | masks

    nodes = [
        contrib("Attention", "x w bias ends", "y0", num_heads=2, scale=0.3),
        contrib("Attention", "x w bias spans", "y1", num_heads=2, mask_filter_value=-2.0),
        contrib("Attention", "x w bias mask - added", "y2", num_heads=2),
        contrib("Attention", "x w bias square", "y3", num_heads=2, unidirectional=1),
        contrib("Attention", "x w bias column", "y4", num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    ]
    assert attention_kernels(assert_like_onnx_runtime(nodes, inputs, PROJECTION)) == len(nodes)


def test_attention_takes_the_masks_of_gpu_kernels():
    def inputs(b, s, _):
        ends, offsets = lengths(b, s), np.arange(b + 1, dtype="i4") * s
        large = integers(2, b, 1, 8, 8) | np.eye(8, dtype="i4")
        masks = {"ends": ends, "packed": np.concatenate([ends, offsets, offsets]), "large": large}
        return {"x": floats(b, s, 8), "square": large[:, 0, :s, :s].copy()} | masks

    def layers(*masks):
        return [contrib("Attention", f"x w bias {mask}", f"y{i}", num_heads=2) for i, mask in enumerate(masks)]

    assert_like_onnx_runtime(layers("packed", "large"), inputs, PROJECTION, written_out=layers("ends", "square"))


def test_attention_with_a_past():
    def inputs(b, s, p):
        left_padded = right_padded(b, p + s)[:, ::-1].copy()
        tokens = {"x": floats(b, s, 8), "codes": integers(256, b, s, 8, dtype="u1")}
        return tokens | {"mask": left_padded, "past": floats(2, b, 2, p, 4)}

    causal = {"num_heads": 2, "unidirectional": 1}
    nodes = [
        contrib("Attention", "x w bias - past", "y0 present0", **causal),
        contrib("Attention", "x w bias mask past", "y1 present1", mask_filter_value=-30.0, **causal),
        contrib("Attention", "x w bias mask past", "y2 present2", mask_filter_value=LOWEST, **causal),
        contrib("QAttention", "codes bytes bias step steps - zero - past", "y3 present3", **causal),
    ]
    weights = PROJECTION | {"bytes": integers(100, 8, 24, dtype="i1") - 50, "steps": abs(floats(24)) / 50}
    weights |= {"step": np.float32(0.01), "zero": np.uint8(125)}
    assert_like_onnx_runtime(nodes, inputs, weights, sizes=[*SIZES, (2, 6, 0), (3, 4, 0)], plans=2)


def rotary_tables(width):
    angles = np.arange(512)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return {"cos": np.cos(angles).astype("f"), "sin": np.sin(angles).astype("f")}


def test_attention_rotates_its_queries_and_keys():
    nodes = [contrib("Attention", "x w bias - past", "y present", num_heads=2, unidirectional=1, do_rotary=1)]
    written_out = [
        standard("MatMul", "x w", "projected"),
        standard("Add", "projected bias", "biased"),
        standard("Split", "biased", "q k v", axis=2, num_outputs=3),
        standard("Shape", "past", "first", start=3, end=4),
        *(contrib("RotaryEmbedding", f"{name} first cos sin", f"turned_{name}") for name in "qk"),
        *(standard("Gather", f"past {name}_index", f"past_{name}") for name in "kv"),
        contrib(
            "MultiHeadAttention",
            "turned_q turned_k v - - - past_k past_v",
            "y all_k all_v",
            num_heads=2,
            unidirectional=1,
        ),
        *(standard("Unsqueeze", f"all_{name} axis", f"stacked_{name}") for name in "kv"),
        standard("Concat", "stacked_k stacked_v", "present", axis=0),
    ]
    weights = PROJECTION | rotary_tables(4) | {"k_index": np.int64(0), "v_index": np.int64(1), "axis": np.array([0])}
    assert_like_onnx_runtime(
        nodes, lambda b, s, p: {"x": floats(b, s, 8), "past": floats(2, b, 2, p, 4)}, weights, written_out=written_out
    )


def test_multi_head_attention():
    def inputs(b, s, p):
        tokens = {"q": floats(b, s, 8), "k": floats(b, p, 8), "v": floats(b, p, 12), "own": floats(b, s, 8) ** 2}
        cache = {"keys": floats(b, 2, p, 4), "values": floats(b, 2, p, 4) ** 2}
        masks = {"ends": lengths(b, p), "mask": right_padded(b, p + s), "added": floats(b, 1, s, p)}
        return tokens | cache | masks

    nodes = [
        contrib("MultiHeadAttention", "q k v wide_bias ends added", "y0", num_heads=2, scale=0.3),
        contrib("MultiHeadAttention", "q keys values bias", "y1", num_heads=2),
        contrib("MultiHeadAttention", "q own q bias mask - keys values", "y2 k2 v2", num_heads=2, unidirectional=1),
        contrib("MultiHeadAttention", "q k v", "y3 k3 v3", num_heads=2, unidirectional=1),
        contrib("MultiHeadAttention", "q k v - - added", "y4 k4 v4 scores", num_heads=2),
    ]
    fast = assert_like_onnx_runtime(nodes, inputs, {"bias": floats(24), "wide_bias": floats(28)})
    assert attention_kernels(fast) == len(nodes)


def test_multi_head_attention_takes_packed_inputs():
    def inputs(b, s, p):
        return {"qkv": floats(b, s, 2, 3, 4), "kv": floats(b, p, 2, 2, 4), "query": floats(b, s, 8)}

    def unpacked(name, parts):
        yield standard("Split", name, " ".join(f"{part}_heads" for part in parts), axis=3, num_outputs=len(parts))
        yield from (standard("Reshape", f"{part}_heads merged", part) for part in parts)

    def layers(packed, packed_keys):
        return [
            contrib("MultiHeadAttention", f"{packed} bias", "y0", num_heads=2),
            contrib("MultiHeadAttention", f"query {packed_keys}", "y1", num_heads=2),
        ]

    written_out = [*unpacked("qkv", ["q", "k", "v"]), *unpacked("kv", ["key", "value"]), *layers("q k v", "key value")]
    weights = {"bias": floats(24), "merged": np.array([0, 0, 8])}
    assert_like_onnx_runtime(layers("qkv - -", "kv"), inputs, weights, written_out=written_out)


def test_rotary_embedding():
    def inputs(b, s, p):
        positions = {"positions": integers(32, b, s, dtype="i8"), "first": np.array([p])}
        return {"x": floats(b, s, 16), "heads": floats(b, 2, s, 8)} | positions

    nodes = [
        contrib("RotaryEmbedding", "x positions cos sin", "y0"),
        contrib("RotaryEmbedding", "x first cos sin", "y1", interleaved=1, num_heads=2, rotary_embedding_dim=4),
        contrib("RotaryEmbedding", "heads positions cos sin", "y2", num_heads=2, rotary_embedding_dim=4),
        contrib("RotaryEmbedding", "x positions cos sin", "y3", num_heads=4),
    ]
    assert_like_onnx_runtime(nodes, inputs, rotary_tables(4))


# As in the files of onnxruntime-genai's model builder, which derive both lengths from the attention mask.
LENGTHS_FROM_MASK = [
    standard("ReduceSum", "mask axis", "counts", keepdims=0),
    standard("Sub", "counts one", "last_wide"),
    standard("Cast", "last_wide", "last", to=6),
    standard("Shape", "mask", "shape"),
    standard("Gather", "shape one", "total_wide"),
    standard("Cast", "total_wide", "total", to=6),
]
DECODER = rotary_tables(16) | {"axis": np.array([1]), "one": np.int64(1), "sinks": floats(4)}


def grouped(inputs, name, **attributes):
    return contrib("GroupQueryAttention", inputs, f"y{name} k{name} v{name}", num_heads=4, kv_num_heads=2, **attributes)


def decoder_inputs(b, s, p, capacity=None):
    """ONNX Runtime takes samples of different lengths in a first prompt, and with one new token."""
    ends = lengths(b, p + s, 1 if p == 0 else s)
    ends[0] = p + s
    tokens = {"q": floats(b, s, 64), "k": floats(b, s, 32), "v": floats(b, s, 32) ** 2, "qkv": floats(b, s, 128)}
    cache = {"keys": floats(b, 2, capacity or p, 16), "values": floats(b, 2, capacity or p, 16) ** 2}
    more = {"positions": integers(20, b, s, dtype="i8"), "added": floats(b, 1, s, p + s)}
    return tokens | cache | more | {"mask": (np.arange(p + s) < ends[:, None]).astype("i8")}


STEPS = [(3, 1, 9), (1, 5, 3), (2, 1, 4), (1, 2, 11), (3, 6, 0), (2, 4, 0)]


def test_group_query_attention_with_a_growing_cache():
    nodes = [
        *LENGTHS_FROM_MASK,
        grouped("q k v keys values last total cos sin", 0, do_rotary=1, local_window_size=3, scale=0.2),
        grouped("qkv - - keys values last total cos sin positions", 1, do_rotary=1, rotary_interleaved=1, softcap=2.0),
        grouped("q k v keys values last total - - - added sinks", 2),
    ]
    assert attention_kernels(assert_like_onnx_runtime(nodes, decoder_inputs, DECODER, sizes=STEPS, plans=2)) == 2


def test_group_query_attention_with_a_cache_of_fixed_size():
    nodes = [
        *LENGTHS_FROM_MASK,
        grouped("q k v keys values last total cos sin - added", 0, do_rotary=1, smooth_softmax=1),
        grouped("q k v keys values last total", 1, causal=0),
    ]
    assert_like_onnx_runtime(nodes, lambda *sizes: decoder_inputs(*sizes, capacity=16), DECODER, sizes=STEPS)


def test_group_query_attention_of_long_sequences():
    """Kernels skip the keys outside the window only when there are many."""
    layer = grouped("q k v keys values last total cos sin", 0, do_rotary=1, local_window_size=150)
    sizes = [(2, 1, 300), (1, 200, 290), (3, 1, 17)]
    assert_like_onnx_runtime([*LENGTHS_FROM_MASK, layer], decoder_inputs, DECODER, sizes=sizes)


def test_a_decoder_layer_in_float16():
    def halved(arrays):
        return {name: x.astype("f2") if x.dtype == "f" else x for name, x in arrays.items()}

    nodes = [
        *LENGTHS_FROM_MASK,
        grouped("q k v keys values last total cos sin", 0, do_rotary=1),
        contrib("SkipSimplifiedLayerNormalization", "y0 q gamma", "normal - - sum", epsilon=1e-5),
    ]
    weights, two_roundings = halved(DECODER | {"gamma": floats(64)}), 2 * float(np.finfo("f2").eps)
    assert_like_onnx_runtime(
        nodes, lambda *sizes: halved(decoder_inputs(*sizes)), weights, sizes=STEPS[:4], share=two_roundings
    )


def test_group_query_attention_reads_the_cache_of_another_layer():
    def inputs(b, s, p):
        return decoder_inputs(b, s, p, capacity=p + s) | {"none": floats(b, 0, 32)}

    nodes = [*LENGTHS_FROM_MASK, grouped("q none none keys values last total cos sin", 0, do_rotary=1)]
    assert_like_onnx_runtime(nodes, inputs, DECODER, sizes=STEPS)


def test_group_query_attention_normalizes_its_heads():
    def normalized(name):
        yield standard("Reshape", f"{name} split", f"{name}_heads")
        yield standard("SimplifiedLayerNormalization", f"{name}_heads gamma", f"{name}_scaled", epsilon=0.1)
        yield standard("Reshape", f"{name}_scaled merged", f"{name}_normal")

    rest = "v keys values last total cos sin"
    nodes = [*LENGTHS_FROM_MASK, grouped(f"q k {rest} - - - - - gamma gamma", 0, do_rotary=1, qk_norm_epsilon=0.1)]
    written_out = [*LENGTHS_FROM_MASK, *normalized("q"), *normalized("k")]
    written_out.append(grouped(f"q_normal k_normal {rest}", 0, do_rotary=1))
    weights = DECODER | {"gamma": floats(16), "split": np.array([0, 0, -1, 16]), "merged": np.array([0, 0, -1])}
    assert_like_onnx_runtime(nodes, decoder_inputs, weights, sizes=STEPS[:4], written_out=written_out)


def test_group_query_attention_rejects_a_length_past_its_cache():
    call = decoder_inputs(2, 1, 4) | {"last": np.int32([4, 2]), "total": np.array(5, "i4")}
    model = model_for([grouped("q k v keys values last total", 0)], [call], {})
    fast = sol.optimize(model)
    assert_close(fast(**call), in_onnx_runtime(model)(*call.values()))
    with pytest.raises(sol.Error, match="out of range"):
        fast(**call | {"last": np.int32([4, 5])})


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (contrib("Attention", "x w bias", "y", num_heads=2, past_present_share_buffer=1), "past_present_share_buffer"),
        (contrib("MultiHeadAttention", "x x x - - - - - n", "y", num_heads=2), "past_sequence_length"),
        (grouped("x x x - - n n", 0, k_quant_type="PER_TENSOR"), "k_quant_type"),
        (grouped("x x x - - n n", 0, sliding_window_cache=1), "sliding_window_cache"),
        (contrib("RotaryEmbedding", "x n w w", "y", scale=2.0), "scale other than 1"),
        (contrib("RotaryEmbedding", "x n w w", "y", num_heads=2, rotary_embedding_dim=4), "half as wide"),
        (contrib("FusedGemm", "w w", "y", transB=1, activation="ScaledTanh"), "ScaledTanh"),
        (contrib("MoE", "x w w - w", "y", use_sparse_mixer=1), "use_sparse_mixer"),
    ],
)
def test_other_forms_are_refused(refused, message):
    call = {"x": floats(1, 3, 8)}
    with pytest.raises(sol.Error, match=message):
        sol.optimize(model_for([refused], [call], PROJECTION | {"n": np.int32([3])}))(**call)
