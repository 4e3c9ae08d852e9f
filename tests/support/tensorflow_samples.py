"""Functions that reach each family of TensorFlow's operations. A parameter's name says which tensor it gets."""

import inspect

import numpy as np
import tensorflow as tf

_random = np.random.default_rng(0)
TENSORS = {
    "x": _random.normal(size=(3, 4, 6)).astype("f"),
    "y": _random.normal(size=(3, 4, 6)).astype("f"),
    "m": _random.normal(size=(6, 5)).astype("f"),
    "picture": _random.normal(size=(2, 9, 8, 4)).astype("f"),
    "volume": _random.normal(size=(2, 4, 5, 4, 2)).astype("f"),
    "kernel": _random.normal(size=(3, 3, 4, 4)).astype("f"),
    "i": np.int32([2, 0, 1]),
}
CHANNELS = np.float32([1, 2, 3, 4])
nn, math = tf.nn, tf.math


def arguments_of(function):
    return [tf.constant(TENSORS[name]) for name in inspect.signature(function).parameters]


def loop(x):
    total, steps = x[:, 0], tf.TensorArray(tf.float32, 4)
    for t in tf.range(4):
        total = tf.tanh(total + x[:, t])
        steps = steps.write(t, total)
    return total, steps.stack()


def branch(x, y):
    if tf.reduce_sum(x) > tf.reduce_sum(y):
        return x * y
    return x - y


def each(*functions):
    return lambda x: [function(x) for function in functions]


SAMPLES = {
    "activations": each(nn.relu, nn.relu6, nn.elu, nn.selu, nn.silu, nn.gelu, nn.softplus, nn.softsign, nn.leaky_relu),
    "functions": each(tf.exp, tf.sin, tf.cos, tf.tanh, tf.sigmoid, tf.atan, tf.abs, tf.square, math.erf, math.expm1),
    "roundings": each(tf.floor, math.ceil, tf.round, tf.sign, math.is_finite, lambda x: tf.cast(x * 9, tf.int32) // -2),
    "softmax": each(nn.softmax, nn.log_softmax, lambda x: nn.softmax(x, 1), tf.reduce_logsumexp, math.l2_normalize),
    "pairs": lambda x, y: [x + y, x / (y * y + 1), tf.maximum(x, y), x**2, math.squared_difference(x, y), x % 0.7],
    "choices": lambda x, y: [tf.where(x > y, x, 0.0), tf.clip_by_value(x, -1, 1), math.divide_no_nan(x, nn.relu(y))],
    "reductions": lambda x: [tf.reduce_sum(x, 1), tf.reduce_mean(x), tf.reduce_max(x, [0, 2], True), tf.argmin(x, -1)],
    "scans": lambda x: [
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        math.cumprod(tf.stop_gradient(x), 2),
        *math.top_k(x, 2),
    ],
    "products": lambda x, y, m: [x @ m, tf.matmul(x, y, transpose_b=True), tf.einsum("bik,kj->jbi", x, m)],
    "tensordot": lambda x, m: tf.tensordot(x, m, 1),
    "slices": lambda x: [x[1:, ::2, -1], x[..., None, 1:5:3], x[:, ::-1], tf.slice(x, [0, 1, 2], [-1, 2, -1])],
    "shapes": lambda x: [tf.reshape(x, [tf.shape(x)[0], -1]), tf.transpose(x), tf.squeeze(x[:, :1], 1), tf.size(x)],
    "joins": lambda x, y: [tf.concat([x, y], -1), tf.stack([x, y], 1), *tf.split(x, [1, -1], 2), *tf.unstack(x, 4, 1)],
    "copies": lambda x: [tf.tile(x, [1, 2, 1]), tf.reverse(x, [1]), tf.repeat(x, 2, 1), tf.ones_like(x)],
    "pads": lambda x: [tf.pad(x, [[0, 0], [1, 2], [2, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
    "gathers": lambda x, i: [tf.gather(x, i, axis=2), tf.gather(x, i, batch_dims=1), tf.gather_nd(x, i[:, None])],
    "scatters": lambda x, i: [math.unsorted_segment_sum(x, i, 4), tf.tensor_scatter_nd_add(x, i[:, None], x)],
    "masks": lambda x, i: [tf.boolean_mask(x, i > 0), tf.one_hot(i, 4), tf.linalg.band_part(x, -1, 0)],
    "losses": lambda x, i: [
        nn.sparse_softmax_cross_entropy_with_logits(i, x[:, 0]),
        nn.softmax_cross_entropy_with_logits(tf.one_hot(i, 6), x[:, 1]),
    ],
    "convolutions": lambda picture, kernel: [
        nn.conv2d(picture, kernel, 2, "SAME"),
        nn.conv2d(picture, kernel, 1, [[0, 0], [2, 0], [1, 1], [0, 0]]),
        nn.atrous_conv2d(picture, kernel, 2, "SAME"),
        nn.depthwise_conv2d(picture, kernel[..., :2], [1, 1, 1, 1], "VALID"),
    ],
    "transposed": lambda picture, kernel: nn.conv2d_transpose(picture, kernel, [2, 18, 15, 4], 2, "SAME"),
    "pools": lambda picture: [nn.max_pool2d(picture, 3, 2, "SAME"), nn.avg_pool2d(picture, 3, 2, "SAME")],
    "volumes": lambda volume: [
        nn.conv3d(volume, volume[:, :2, :2, :2], [1] * 5, "SAME"),
        nn.max_pool3d(volume, 2, 2, "VALID"),
    ],
    "norms": lambda picture: [
        tf.compat.v1.nn.fused_batch_norm(picture, CHANNELS, CHANNELS)[0],
        tf.compat.v1.nn.fused_batch_norm(picture, CHANNELS, CHANNELS, CHANNELS, CHANNELS, is_training=False)[0],
        *nn.moments(picture, [1, 2]),
    ],
    "resizes": lambda picture: [tf.image.resize(picture, (5, 13), method) for method in ("bilinear", "nearest")],
    "blocks": lambda picture: nn.space_to_depth(nn.depth_to_space(picture, 2)[:, 2:], 4),
    "random": lambda x: [x * tf.random.stateless_uniform([6], [1, 2]), x + tf.random.stateless_normal([4, 6], [3, 4])],
    "loop": loop,
    "branch": branch,
}
