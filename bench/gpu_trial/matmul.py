"""SOL's own batched matmul, tuned and with the vendor's library forbidden, beside cuBLASLt's."""

import functools
import sys
from collections.abc import Callable

import torch

import sol
from rounds import in_turns

from .cublaslt import CublasLt
from .networks import relative_error
from .target import Target, report

# The operands' dtype, and the error that its rounding allows.
PRECISIONS = {
    "float16": (torch.float16, 1e-3),
    "bfloat16": (torch.bfloat16, 8e-3),
    "tf32": (torch.float32, 2e-3),
    "float32": (torch.float32, 1e-5),
}
# The batch, and M, N and K.
SHAPES = [(8, 1024), (2, 4096)]
SMALL_SHAPES = [(2, 32)]
LAUNCHES_A_TURN = 10
TIMED_SECONDS = 1


def compare(target: Target, library: CublasLt, precision: str, batch: int, side: int) -> bool:
    dtype, most_error = PRECISIONS[precision]
    a, b = (torch.randn(batch, side, side).to("cuda", dtype) for _ in range(2))
    flags = sol.Determinism.GEMM_TF32 if precision == "tf32" else sol.Determinism.PRECISE
    fast = sol.optimize(torch.bmm, determinism=flags)
    products: dict[str, Callable[[], torch.Tensor]] = {
        "SOL": functools.partial(fast, a, b),
        "cuBLASLt": library.matmul(a, b, precision == "tf32"),
    }
    exact = [a.double() @ b.double()]
    errors = {name: relative_error([product()], exact) for name, product in products.items()}
    launches = 1 if target.small else LAUNCHES_A_TURN

    def turn(product: Callable[[], torch.Tensor]) -> None:
        for _ in range(launches):
            product()
        target.synchronize()

    rounds = in_turns({name: functools.partial(turn, product) for name, product in products.items()}, TIMED_SECONDS)
    operations = 2e-12 * launches * batch * side**3
    schedules = [kernel.schedule for network in sol.explain(fast).networks for kernel in network.kernels]
    report(
        {"matmul": f"{precision} {batch} x {side}^3"}
        | {f"TFLOP/s {name}": operations / seconds for name, seconds in rounds.medians().items()}
        | {"x cuBLASLt": rounds.speed("SOL", ["cuBLASLt"])}
        | {f"error {name}": error for name, error in errors.items()}
        | {"schedule": "; ".join(schedules)}
    )
    return all(error <= most_error for error in errors.values())


def main() -> None:
    target = Target.of_this_job()
    target.enter(options="no-library")
    sol.config["strict"], sol.config["libraries"] = True, "never"
    torch.manual_seed(0)
    library = CublasLt()
    shapes = SMALL_SHAPES if target.small else SHAPES
    right = [compare(target, library, precision, *shape) for shape in shapes for precision in PRECISIONS]
    if not all(right):
        sys.exit("a product is further from the exact one than its rounding allows")


if __name__ == "__main__":
    with torch.no_grad():
        main()
