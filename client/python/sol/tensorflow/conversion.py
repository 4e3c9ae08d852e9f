"""Turns a concrete function's graph into a program. Calls are inlined, and a variable becomes its successive values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sol._core.program.builder import Builder
from sol._core.program.refusals import Unsupported

from . import lists
from .protos import attributes_of, definition_of, foreign_type, in_order, outputs_of

_PASSING = ("Identity", "IdentityN", "Snapshot", "EnsureShape", "GuaranteeConst", "NoOp", "DisableCopyOnRead")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_DRAWS = ("RandomUniform", "RandomStandardNormal")
_ASSIGNMENTS = {"AssignVariableOp": None, "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_READS = {"ResourceGather": "Gather", "ResourceGatherNd": "GatherNd", "VariableShape": "Shape"}
ASSERTIONS = -1  # The key in `state` that holds whether all assertions have passed.


class Handle(NamedTuple):
    variable: int


Value = int | Handle


class Conversion:
    def __init__(self, builder: Builder, graph: Any, variables: Sequence[int], floats: Sequence[bool]) -> None:
        """`variables` are their values at the start, and `floats` says which have gradients."""
        self._starts = {number: value for number, value in enumerate(variables) if floats[number]}
        self.state = {ASSERTIONS: builder.constant(True), **dict(enumerate(variables))}
        self.lacking: list[int] = []  # Unsupported operations with effects, yielded so that they are reported.
        self.custom_gradient: str | None = None  # The name of a node that has one.
        self.draws = False
        self.inner_tables: set[int] = set()  # The variables from which a nested function, branch or loop takes rows.
        self.has_call_in_control_flow = False  # A branch or a loop of the graph's own calls a tf.function.
        self._outermost = ""  # The operator of the graph's own node that is being converted.
        self._builder = builder
        self._functions = {function.signature.name: function for function in graph.library.function}

    def run(
        self, nodes: Sequence[Any], given: dict[str, Value], outputs: Sequence[str], prefix: str = ""
    ) -> list[Value]:
        values = dict(given)
        for node in in_order(nodes):
            if node.name in given:
                continue
            operands = [values[name] for name in node.input if name[0] != "^"]
            names = outputs_of(node)
            made = self._convert(node, operands, len(names), prefix + node.name)
            values |= zip(names, made, strict=False)
            values |= {f"{node.name}:{i}" if i else node.name: value for i, value in enumerate(made)}
        return [values[name] for name in outputs]

    def _call(self, node: Any, attribute: str, operands: Sequence[Value], name: str) -> list[Value]:
        function = self._functions[node.attr[attribute].func.name]
        given = {each.name: value for each, value in zip(function.signature.input_arg, operands, strict=True)}
        outputs = [function.ret[each.name] for each in function.signature.output_arg]
        return self.run(function.node_def, given, outputs, name + "/")

    def _convert(self, node: Any, operands: list[Any], results: int, name: str) -> Sequence[Value]:
        op, builder = node.op, self._builder
        if not (is_nested := name != node.name):
            self._outermost = op
        if op in _PASSING:
            return self._with_own_gradient(operands, name) if "_gradient_op_type" in node.attr else operands
        if op in CALLS:
            self.has_call_in_control_flow |= self._outermost not in CALLS
            return self._call(node, "f", operands, name)
        if op in ("If", "StatelessIf"):
            return self._branch(node, operands, name)
        if op in ("While", "StatelessWhile"):
            return self._loop(node, operands, name)
        if op == "Assert":
            [self.state[ASSERTIONS]] = builder.add("LogicalAnd", [self.state[ASSERTIONS], operands[0]], name=name)
            return []
        if (unknown := foreign_type(node)) is not None:
            return self._lack(node, f"{op} of {unknown}", operands, results, name)
        if op == "Const":
            return [builder.constant(tf.make_ndarray(node.attr["value"].tensor))]
        if is_nested and (table := self._table_of(node, operands)) is not None:
            self.inner_tables.add(table)
        if operands and isinstance(operands[0], Handle):
            variable, operands[0] = operands[0].variable, self.state[operands[0].variable]
            if op == "ReadVariableOp" or op in _READS:
                operands[0] = self._read(variable, name)
            if op == "ReadVariableOp":
                return operands
            if op in _ASSIGNMENTS:
                step = _ASSIGNMENTS[op]
                self.state[variable] = operands[1] if step is None else builder.add(step, operands, name=name)[0]
                return []
            if op not in _READS:
                return self._lack(node, op, operands, results, name)
            op = _READS[op]
        elif op in _DRAWS:
            self.draws = True
            operands += builder.add("sol.key", [], name=name)
        elif op in lists.STEPS:
            return [lists.STEPS[op](lists.Use(builder, node, operands, name))]
        elif definition_of(op).is_stateful or any(isinstance(each, Handle) for each in operands):
            return self._lack(node, op, operands, results, name)
        return builder.add(op, operands, attributes_of(node), name=name, results=results)

    def _table_of(self, node: Any, operands: list[Any]) -> int | None:
        """The variable to which the node gives a sparse gradient."""
        if node.op not in ("GatherV2", "ResourceGather") or node.attr["batch_dims"].i:
            return None
        if isinstance(table := operands[0], Handle):
            return table.variable
        if not np.array_equal(self._builder.constants.get(operands[2], -1), 0):
            return None
        table = self._uncast(table)
        return next((variable for variable, start in self._starts.items() if start == table), None)

    def _uncast(self, value: Any) -> Any:
        while (maker := self._builder.makers.get(value, {})).get("op") == "Cast":
            value = maker["in"][0]
        return value

    def _read(self, variable: int, name: str) -> int:
        """A variable's current value. After a write, its gradient still goes to the variable, bypassing the write."""
        value, start = self.state[variable], self._starts.get(variable)
        if start is None or value == start:
            return value

        def made(op: str, *operands: int) -> int:
            return self._builder.add(op, operands, name=name)[0]

        finite = made("SelectV2", made("IsFinite", start), start, made("ZerosLike", start))
        return made("Sub", made("StopGradient", value), made("Sub", made("StopGradient", finite), finite))

    def _lack(self, node: Any, title: str, operands: list[Value], results: int, name: str) -> list[int]:
        plain = [each for each in operands if isinstance(each, int)]
        made = self._builder.add(title, plain, name=name, results=max(results, 1))
        if definition_of(node.op).is_stateful:
            with self._builder.outermost():
                self.lacking += self._builder.add(title, [], name=name)
        return made

    def _with_own_gradient(self, operands: list[Any], name: str) -> list[Value]:
        """Handles a node with a custom gradient. tf.nn.silu has one only to save memory, so it becomes a Silu."""
        x = operands[min(1, len(operands) - 1)]
        gate = self._other_factor(operands[0], x)
        if gate is not None and (sigmoid := self._builder.makers.get(gate, {})).get("op") == "Sigmoid":
            slope = self._uncast(self._other_factor(sigmoid["in"][0], x))
            if slope in self._builder.constants and np.array_equal(self._builder.constants[slope], 1):
                return [*self._builder.add("Silu", [x], name=name), *operands[1:]]
        self.custom_gradient = name
        return operands

    def _other_factor(self, product: int, factor: int) -> Any:
        maker = self._builder.makers.get(product, {})
        return maker["in"][maker["in"][0] == factor] if maker.get("op") == "Mul" and factor in maker["in"] else None

    def _branch(self, node: Any, operands: list[Any], name: str) -> list[Value]:
        before, blocks, ends = self.state, [], []
        for attribute in ("then_branch", "else_branch"):
            self.state = dict(before)
            with self._builder.block() as block:
                ends.append((self._call(node, attribute, operands[1:], name), self.state))
            blocks.append(block)
        written = [key for key, value in before.items() if any(state[key] != value for _, state in ends)]
        for block, (results, state) in zip(blocks, ends, strict=True):
            block["out"] = _plain(results, name) + [state[key] for key in written]
        made = self._builder.add("sol.if", operands[:1], name=name, results=len(blocks[0]["out"]), blocks=blocks)
        count = len(made) - len(written)
        self.state = before | dict(zip(written, made[count:], strict=True))
        return list(made[:count])

    def _loop(self, node: Any, operands: list[Value], name: str) -> list[Value]:
        builder, before, lacking = self._builder, dict(self.state), list(self.lacking)
        # A trial iteration, which is discarded, shows what changes. The rest stays outside, so weights stay weights.
        with builder.block():
            marks = [each if isinstance(each, Handle) else builder.fresh(1)[0] for each in operands]
            moving = [i for i, each in enumerate(self._call(node, "body", marks, name)) if each != marks[i]]
            self._call(node, "cond", marks, name)
        written = [key for key, value in before.items() if self.state[key] != value]
        self.state, self.lacking = dict(before), lacking

        def entered(states: list[int]) -> list[Value]:
            self.state = before | dict(zip(written, states[len(moving) :], strict=True))
            changed = dict(zip(moving, states, strict=False))
            return [changed.get(i, each) for i, each in enumerate(operands)]

        def tested(values: list[Value]) -> list[int]:
            condition = self._call(node, "cond", values, name)
            return _plain([*condition, *[values[i] for i in moving], *[self.state[key] for key in written]], name)

        start = tested(operands)
        with builder.block(builder.fresh(len(start) - 1)) as body:
            given = entered(body["in"])
            turned = self._call(node, "body", given, name)
            body["out"] = tested([turned[i] if i in moving else each for i, each in enumerate(given)])
        return entered(builder.add("sol.while", start, name=name, results=len(start) - 1, blocks=[body]))


def _plain(values: Sequence[Value], name: str) -> list[int]:
    if any(isinstance(each, Handle) for each in values):
        raise Unsupported(f"{name!r} chooses between variables")
    return [each for each in values if isinstance(each, int)]
