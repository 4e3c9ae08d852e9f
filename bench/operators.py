"""Each operator of PyTorch's samples, grown to a real size, beside eager: ``operators.py [NAME...]``. Prints JSON."""

import contextlib
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import sol
from rounds import Rounds, Runner, timed
from summary import Targets

# A sample grows until one of its tensors has this many elements, or until PyTorch takes this long.
ELEMENTS = 1 << 22
LONG_SECONDS = 0.02
SHORT_SECONDS = 2e-4  # Below this, PyTorch has only made a view or a few elements, and the call is all that counts.
MOST_SAMPLES = 6
ROUNDS = 5
SLOWEST = "highest time / eager's"
TARGETS: Targets = {SLOWEST: (2.0, False)}
# PyTorch does not check these operators' indices, which growing would put out of range.
UNCHECKED = ("embedding_bag", "max_unpool", "segment_reduce", "_unsafe_", "ctc_loss", "lu_", "ldl_", "as_strided")

Arguments = tuple[Any, Any, Any]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def grown(arguments: Arguments, sizes: set[int], factor: int) -> Any:
    """Each dimension that has one of these sizes gets `factor` times as long. Floats move a little, to avoid ties."""

    def grow(tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(tensor.shape):
            tensor = tensor.repeat_interleave(factor, axis) if size in sizes else tensor
        return tensor * (1 - torch.rand_like(tensor) / 8) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, grow, arguments)


def at_a_real_size(model: Callable[..., Any], arguments: Arguments) -> Iterator[Arguments]:
    """Tries growing all dimensions, and then only the first, since other arguments may name a size."""
    shapes = [tensor.shape for tensor in tensors_in(arguments)]
    every = {size for shape in shapes for size in shape} - {0, 1}
    for sizes in (every, every & set(shapes[0][:1])):
        factor, elements = 1, 0
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            while sizes and factor < ELEMENTS:
                factor += factor if elements < ELEMENTS // 32 else max(factor // 4, 1)
                large = grown(arguments, sizes, factor)
                elements = max(tensor.numel() for tensor in tensors_in((large, model(*large))))
                if elements >= ELEMENTS or timed(lambda large=large: model(*large)) > LONG_SECONDS:  # type: ignore[misc]
                    yield large
                    return


def runner_of(model: Callable[..., Any], arguments: Arguments, trains: bool) -> Runner:
    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone().requires_grad_(trains and tensor.is_floating_point())

    arguments = tree_map_only(torch.Tensor, leaf, arguments)
    leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]

    def run() -> None:
        results = [tensor for tensor in tensors_in(model(*arguments)) if tensor.requires_grad]
        if trains:
            torch.autograd.grad(results, leaves, [tensor.detach() for tensor in results], allow_unused=True)

    return run


def time_over_eager(model: Callable[..., Any], arguments: Arguments, trains: bool) -> float | None:
    """None unless SOL's kernels do all the work, and PyTorch has some to do."""
    runners = {"eager": runner_of(model, arguments, trains), "sol": runner_of(sol.optimize(model), arguments, trains)}
    try:
        for runner in (*runners.values(), *runners.values()):
            runner()
    except (RuntimeError, ValueError):  # Under `strict`, sol.Error is one of these.
        return None
    rounds = Rounds.of(
        {peer: min(timed(runner), timed(runner)) for peer, runner in runners.items()} for _ in range(ROUNDS)
    )
    return rounds.ratio("sol", "eager") if rounds.medians()["eager"] > SHORT_SECONDS else None


def measure(op: Any) -> Iterator[tuple[str, float]]:
    def model(first: Any, args: Any, kwargs: Any) -> Any:
        """Views are copied, because SOL leaves a mere view of an argument to PyTorch."""
        result = op.op(first, *args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x.clone() if x._is_view() else x, result)

    torch.manual_seed(0)
    samples = [(each.input, each.args, each.kwargs) for each in op.sample_inputs("cpu", torch.float32)]
    samples = [
        each
        for each in samples
        if tensors_in(each) and all(t.layout == torch.strided and t.numel() for t in tensors_in(each))
    ]
    samples.sort(key=lambda each: -min(tensors_in(each)[0].numel(), 20))
    arguments = next((large for each in samples[:MOST_SAMPLES] for large in at_a_real_size(model, each)), None)
    if arguments is None:
        return
    for trains in (False, True)[: 1 + op.supports_autograd]:
        if (ratio := time_over_eager(model, arguments, trains)) is not None:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(arguments)[:3])
            print(f"{op.full_name}{' with gradients' * trains} {shapes}: {ratio:.2f}", file=sys.stderr, flush=True)
            yield op.full_name + " with gradients" * trains, ratio


def main(names: list[str]) -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    every: list[Any] = op_db
    ops = [op for op in every if torch.float32 in op.supported_dtypes("cpu") and (op.full_name in names or not names)]
    ratios = dict(each for op in ops if not any(word in op.name for word in UNCHECKED) for each in measure(op))
    slow = {name: ratio for name, ratio in ratios.items() if ratio > TARGETS[SLOWEST][0]}
    means = {"cases": len(ratios), "mean time / eager's": statistics.geometric_mean(ratios.values())}
    return {"ratios": means | {SLOWEST: max(ratios.values())} | slow}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sol.config["strict"], sol.config["verify"], sol.config["autotuning"] = True, False, False
    print(json.dumps(main(sys.argv[1:])))
