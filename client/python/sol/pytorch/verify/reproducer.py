"""Writes a script that shows one operator's fault. It has shapes, dtypes and settings, and none of the model's data."""

import tempfile
from typing import Any

import torch

from sol._native import version
from sol.pytorch.graph.expressions import evaluate
from sol.pytorch.graph.graph import Computed, Graph, Node, Step
from sol.pytorch.graph.trace import order_of

# The operators just before may have been fused with the one at fault.
_DEPTH = 3
_SCRIPT = '''"""SOL {sol} differed from PyTorch {torch} at {operator}. The inputs here are random."""

import torch

import sol


def tensor(shape, order, dtype):
    made = torch.empty_permuted(shape, order, dtype=dtype)
    return made.normal_() if dtype.is_floating_point else made.zero_()


def inputs():
    torch.manual_seed(0)
    return [
{inputs}
    ]


def model({names}):
{body}
    return [{results}]


sol.config["strict"], sol.config["verify"] = True, False
with torch.no_grad():
    torch.testing.assert_close(sol.optimize(model)(*inputs()), model(*inputs()), rtol={tolerance}, atol={tolerance})
'''


def _text_of(value: Any, graph: Graph) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(_text_of(item, graph) for item in value) + "]"
    if isinstance(value, Computed):
        return str(evaluate(value.expression, lambda id: graph.nodes[id].shape))
    if isinstance(value, float):
        return f"float('{value}')"
    return f"t{value.id}" if isinstance(value, Node) else repr(str(value) if type(value) is torch.device else value)


def _line_of(step: Step, graph: Graph) -> str:
    arguments = ", ".join(f"{name}={_text_of(value, graph)}" for name, value in step.arguments.items())
    targets = "".join(f"t{node.id}, " for node in step.results)
    listed = len(step.results) != 1 or "List" in str(step.func._schema.returns[0].type)
    return f"    {f'({targets})' if listed else targets[:-2]} = torch.ops.{step.func}({arguments})"


def _move_of(node: Node, graph: Graph) -> str:
    return "" if node.on_host else f'.to("{graph.gpu}")'


def write_reproducer(graph: Graph, culprit: Step, tolerance: float) -> str:
    """Returns the file's path."""
    chosen = {culprit}
    for _ in range(_DEPTH):
        makers = {node.step for step in chosen for node in step.operands}
        chosen |= {step for step in makers if step is not None and step.fallback is None and not step.schema.rate}
    steps = [step for step in graph.steps if step in chosen and step.results]
    inputs = list(dict.fromkeys(node for step in steps for node in step.operands if node.step not in chosen))
    script = _SCRIPT.format(
        sol=version,
        torch=torch.__version__,
        operator=culprit.schema.name,
        inputs="\n".join(
            f"        tensor({list(n.shape)}, {order_of(n, False)}, {n.dtype}){_move_of(n, graph)}," for n in inputs
        ),
        names=", ".join(f"t{node.id}" for node in inputs),
        body="\n".join(_line_of(step, graph) for step in steps),
        results=", ".join(f"t{node.id}" for node in culprit.results),
        tolerance=tolerance,
    )
    with tempfile.NamedTemporaryFile("w", prefix="sol-reproducer-", suffix=".py", delete=False) as file:
        file.write(script)
    return file.name
