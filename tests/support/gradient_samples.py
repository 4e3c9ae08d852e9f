"""Runs a model on an operator sample, and then its backward pass."""

import collections

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# The part of PyTorch's SampleInput that is used here. Importing that takes seconds, and needs expecttest.
Sample = collections.namedtuple("Sample", "input args kwargs")


def fresh(tensor):
    """A leaf with the same values and strides."""
    dense = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == tensor.nbytes
    return (tensor.detach().clone() if dense else tensor.detach()).requires_grad_(tensor.requires_grad)


def in_float64(sample, dtype):
    def widen(tensor):
        return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.dtype == dtype else tensor

    return Sample(*tree_map_only(torch.Tensor, widen, (sample.input, sample.args, sample.kwargs)))


def distinct_like(tensor):
    """Random bfloat16s have ties, whose order, and so whose gradients, PyTorch leaves open."""
    bits = (torch.randperm(tensor.numel()) + 0x3000).to(torch.int16)
    return bits.view(torch.bfloat16).view(tensor.shape).requires_grad_()


def cotangent_of(result, generator):
    """Its values depend on neither the result's strides nor its precision."""
    values = torch.randn(result.shape, generator=generator, device="cpu").to(result.device, result.dtype)
    return values if result.layout == torch.strided else values.sparse_mask(result.detach())


@torch.enable_grad()
def run_with_gradients(model, sample):
    """The results, which of those are tracked, the arguments afterwards, and their gradients, which may be None."""
    arguments = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    torch.manual_seed(0)
    results = tree_leaves(model(*arguments))
    tracked = [torch.is_tensor(result) and result.requires_grad for result in results]
    outputs = [result for result, is_tracked in zip(results, tracked, strict=True) if is_tracked]
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(outputs, [cotangent_of(output, generator) for output in outputs])
    gradients = [tensor.grad for tensor in tensors if tensor.is_leaf]
    return tree_map_only(torch.Tensor, torch.Tensor.detach, [*tracked, *results, *tensors, *gradients])
