"""A dispatch mode that sees the ATen calls of one run of a model, runs them, and records them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from sol import _native
from sol._core.config import config
from sol._core.guards.watch import Abandoned
from sol.pytorch.base.dispatch_keys import (
    Autocast,
    as_if_unobserved,
    as_in_pytorch,
    autocast_of_caller,
    current_autocast,
)
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.lines import users_line
from sol.pytorch.base.refusals import NeedsDynamo, NeedsPlainDropout, Unsupported
from sol.pytorch.base.tensors import dense_order, span_of, storage_of
from sol.pytorch.graph import draws, packing
from sol.pytorch.graph.graph import Node, Step, leaves_of, tensors_in
from sol.pytorch.graph.schemas import Schema, own_schema, schema_of
from sol.pytorch.graph.symbolic import pinned, plain
from sol.pytorch.graph.tracking import Checkpoints, FunctionCall, changes_the_past
from sol.pytorch.guards.interception import observing

from . import dynamic_layers, libraries, masks, randomness, recurrent
from .builder import GraphBuilder
from .rewrites import COMPUTATIONS, VIEWS, through_a_copy
from .saving import Saving

_RESHAPES = {f"aten::{name}_": name for name in ("squeeze", "unsqueeze", "t", "transpose", "swapdims", "swapaxes")}
_RESHAPES["aten::detach_"] = "detach"
_ABOUT_DTYPES = {"aten::promote_types", "aten::can_cast"}  # Their answers follow from what is guarded.


class Recorder(TorchDispatchMode):
    """After a failure the model runs on, so its result is PyTorch's. Only `give_up` ends the run."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo means importing it, which takes longer than all the rest.

    def __init__(self, builder: GraphBuilder, journal: Journal, saving: Saving, keeps_idle_dropout: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.failure: Unsupported | None = None
        self.gave_up = False
        self.values_read = 0
        self._keeps_idle_dropout = keeps_idle_dropout
        self.idle: set[Node] = set()  # The operands and results of dropout with a rate of 0, which share memory.
        self.checkpoints = Checkpoints()
        self.hid_a_write = False  # Whether a write was hidden from autograd.
        self.is_guarded: Callable[[Any], bool] = lambda _value: False
        self.on_fact: Callable[[torch.Tensor, str], None] = lambda _tensor, _name: None
        self._in_function = False
        self._framework_rng = config["framework_rng"]
        self._drawing = False
        self._saving = saving
        self._builder = builder
        self._graph = builder.graph
        self._journal = journal
        self._spared: set[Node] = set()
        self._unversioned: set[Node] = set()
        self._masks = masks.Masks(builder)

    @property
    def keeps_idle_dropout(self) -> bool:
        """On a GPU, where plans are quick to make, it would cost more in each step than it saves once."""
        return self._keeps_idle_dropout and self._graph.gpu is None

    def give_up(self, reason: str) -> None:
        self.failure, self.gave_up = self.failure or NeedsDynamo(f"{reason} (at {users_line()})"), True
        raise Abandoned

    def read_fact(self, tensor: torch.Tensor, name: str) -> None:
        """Guards a property that the model has read. One of a tensor that the run has made needs no guard."""
        node = self._builder.known(tensor)
        if node is None or node.step is None:
            self.on_fact(tensor, name)
        elif name == "_version" and node.root.step is None:
            self.give_up("the model reads the version of a view, which cannot be guarded")

    def saw_error(self) -> None:
        """Notes an operator's error, which matters only if the model catches it. Dynamo would not raise it there."""
        self.failure = Unsupported(f"the model catches an error from one of PyTorch's operators (at {users_line()})")

    def read_layout(self) -> None:
        self._graph.reads_layout = self._graph.reads_layout or users_line()

    def varies(self, tensor: torch.Tensor) -> bool:
        node = self._builder.known(tensor)
        return node is not None and bool(node.variable)

    def spared_a_copy(self, tensor: torch.Tensor) -> None:
        """Notes that `contiguous` or `to` returned its argument. Other strides would copy, and change aliasing."""
        with observing(None), torch._C._DisableTorchDispatch():
            if (node := self._attempt(self._builder.node_of, tensor)) is not None:
                self._spared.add(node.root)

    def made_unversioned(self, tensor: torch.Tensor) -> None:
        if (node := self._builder.known(tensor)) is not None:
            self._unversioned.add(node)

    def pushed_saving_hook(self, pack: Any) -> None:
        self.checkpoints.enter(pack)

    def popped_saving_hook(self) -> None:
        if not self.checkpoints.leave():
            self.failure = self.failure or Unsupported("the model removes hooks for saved tensors that it has not set")

    def sizes_of(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        node = self._builder.known(tensor)
        if node is None and id(tensor) in self._builder.reachable:
            # It becomes an input even if no operator gets it, so that the plan checks the shape that was read.
            with observing(None), torch._C._DisableTorchDispatch():
                self._attempt(self._builder.node_of, tensor)
        elif node is None:
            self.read_layout()
        if node is None or not node.variable or self.failure is not None or tensor.is_nested:
            return tuple(torch._C.TensorBase.size(tensor))
        return self._builder.sizes_of(node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with observing(None):
            try:
                if func.namespace != "aten":  # It may be the user's Python.
                    return self._dispatch(func, args, kwargs or {})
                return _native.call_unwatched(self._dispatch, func, args, kwargs or {})
            except Exception:
                self.saw_error()
                raise

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = schema_of(func)
        named = {**dict(zip(schema.arguments, args, strict=False)), **kwargs}
        tensors = tensors_in([*named.values()])
        autocast = autocast_of_caller()

        def run() -> Any:
            with self._layers_for(schema, named, autocast), self._saving_hooks():
                return func(*plain(args), **{name: plain(value) for name, value in kwargs.items()})

        if func.namespace == "profiler" or schema.name in _ABOUT_DTYPES:
            return run()
        if self._in_function:
            if any(self._builder.known(t) or self.is_outside(t) for t in self._prepare_for_effects(schema, named)):
                self.give_up("an autograd.Function writes to a tensor that it has not made")
            return run()
        kernel = self._attempt(self._attention_kernel, named, autocast) if schema.name == libraries.ATTENTION else None
        if schema.name in randomness.NAMES and not (self.failure or self._drawing or kernel):
            rewrite = randomness.with_pytorchs_draws if self._framework_rng else randomness.with_own_draws
            if (drawn := rewrite(self, schema.name, named)) is not None:
                return drawn
        if schema.name == "aten::cross_entropy_loss" and torch.is_grad_enabled() and self.keeps_idle_dropout:
            named.setdefault("label_smoothing", 0.0)  # So that a sweep which includes 0 shares one plan.
        if not self.failure and (replaced := self._as_other_calls(func, schema, named, run, autocast)) is not None:
            return replaced
        if (schema.name in VIEWS or schema.name in COMPUTATIONS) and not (self.failure or schema.written):
            rewritten = self._rewrite(schema.name, args, kwargs, run, autocast)
            if rewritten is not None:
                return rewritten
        if schema.name == "aten::lift_fresh":
            self._attempt(self._add_constant, args[0])
            return args[0]
        if schema.reshapes_in_place:
            return self._reshape_in_place(func, schema, args, run)

        written = self._prepare_for_effects(schema, named)
        step = self._attempt(self._builder.begin, func, schema, named, written)
        if step is not None and schema.composite and not schema.translated:
            pending = {kind: dtype for kind, dtype in autocast.items() if kind not in schema.autocast_rules}
            result, complete = self._decompose(step, tensors, args, kwargs, pending)
            if complete:
                return result
        else:
            result = run()
        self.values_read += schema.reads_value
        if step is not None:
            step.autocast, step.extras = autocast, kernel
            self._attempt(self._finish, step, tensors, result)
            self._attempt(self._note_layout, step, named, result)
            step.deliberate |= self._framework_rng and schema.random and func.namespace == "aten"
            if self._drawing and schema.name in randomness.NAMES:
                step.fallback = "framework_rng is on"
        return result

    def _as_other_calls(
        self, func: Any, schema: Schema, named: dict[str, Any], run: Callable[[], Any], autocast: Autocast
    ) -> Any:
        """Records a call that the plugin takes only in another form, and returns its result. None for any other."""
        if schema.name == "aten::_pack_padded_sequence":
            return self._pack(named, run)
        if schema.name == dynamic_layers.NAME:
            return self._dynamic_linear(named, run)
        if schema.name in recurrent.NAMES and recurrent.drops(named):
            with self._reentered(autocast), observing(self):
                return recurrent.layer_by_layer(func, named)
        if schema.writes_out:
            with self._reentered({}), observing(self):
                return through_a_copy(func, named)
        if not masks.selects(schema.name, named):
            return None
        with self._reentered(autocast), observing(self):
            ours = self._masks.record(func, schema.name, named)
        return self._standing_for(run(), ours) if schema.name == "aten::nonzero" else ours

    def _attention_kernel(self, named: dict[str, Any], autocast: Autocast) -> dict[str, Any] | None:
        if self._graph.library_setting == "never":
            return None
        if named.get("dropout_p"):  # A plan repeats the calls inside a checkpoint, which would then draw again.
            operands = [self._builder.known(tensor) for tensor in tensors_in([*named.values()])]
            if self.checkpoints.current() or not libraries.draws_in_order(self._graph, operands):
                return None
        with as_in_pytorch({}):
            return libraries.attention_kernel(self._graph, named, autocast)

    def _finish(self, step: Step, tensors: list[torch.Tensor], result: Any) -> None:
        step.checkpoint = self.checkpoints.current() if step.grad_enabled else 0
        if step.checkpoint and any(node.root.step is None for node in step.writes):
            raise Unsupported(
                "the model updates a tensor inside a checkpoint, which PyTorch does again in the backward pass"
            )
        if self._unversioned and any(changes_the_past(self._graph, node, self._unversioned) for node in step.writes):
            raise Unsupported(
                "the model writes through Tensor.data to what PyTorch may have saved for the backward pass"
            )
        self._builder.finish(step, tensors, result)
        self._saving.count(step)

    def _saving_hooks(self) -> contextlib.AbstractContextManager[None]:
        """An autograd.Function may run a backward pass of its own, and a failed recording's result is worth keeping."""
        return contextlib.nullcontext() if self._in_function or self.failure else self._saving.for_operator()

    def _layers_for(self, schema: Schema, named: dict[str, Any], autocast: Autocast) -> Any:
        """The dispatch keys to run an operator with. Recording must not change an outside tensor's autograd history."""
        targets = [t for t in tensors_in([named.get(name) for name in schema.written]) if self.is_outside(t)]
        if targets and torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in([*named.values()])):
            owners = [t if t._base is None else t._base for t in targets]
            if not any(owner.is_leaf for owner in owners) and self.failure is None:
                self.hid_a_write = True
                return as_in_pytorch(autocast, autograd=False)
            self.failure = self.failure or Unsupported(
                "the model writes a value that needs gradients to an argument or a buffer"
            )
            self.give_up(str(self.failure))
        return as_in_pytorch(autocast)

    def is_outside(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._builder.outside or id(tensor) in self._builder.reachable

    def call_own(self, function: Callable[..., torch.Tensor], named: dict[str, Any]) -> torch.Tensor:
        schema = draws.SCHEMAS[function]
        step = self._attempt(self._builder.begin, function, schema, named, self._prepare_for_effects(schema, named))
        with self._layers_for(schema, named, {}), self._saving_hooks():
            result = function(**named)
        if step is not None:
            self._attempt(self._finish, step, tensors_in([*named.values()]), result)
            if function is draws.drop and not named["rate"]:
                self.idle.update(node.root for node in (*step.operands, *step.results))
        return result

    def _pack(self, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        result = run()
        sizes = packing.measure(named["lengths"])
        self._attempt(self._builder.add_measurement, named["lengths"], sizes)
        named = named | {"sizes": sizes}
        if (step := self._attempt(self._builder.begin, packing.pack, packing.PACK, named, [])) is not None:
            self._attempt(self._finish, step, tensors_in([*named.values()]), result)
        return result

    def _dynamic_linear(self, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        result, weights = run(), dynamic_layers.weights_of(named["W_prepack"])
        for tensor in weights.values():
            if self._builder.known(tensor) is None:
                node = self._builder.add_input(tensor, parameter=True)
                self._graph.private.update([node] if tensor is not weights.get("bias") else [])
        named = {"input": named["X"], **weights, "reduce_range": named.get("reduce_range", False)}
        step = self._attempt(self._builder.begin, dynamic_layers.linear, dynamic_layers.SCHEMA, named, [])
        if step is not None:
            self._attempt(self._finish, step, tensors_in([*named.values()]), result)
        return result

    def call_for_draws(self, function: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._drawing = True
        try:
            with self._reentered({}), observing(self):
                return function()
        finally:
            self._drawing = False

    def call_function(self, function: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Records an autograd.Function as one opaque call, which PyTorch runs each time."""
        if kwargs:
            self.give_up(f"{function.__name__} has a backward of its own, and is given keywords")
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        with observing(None):
            with torch._C._DisableTorchDispatch():
                call = self._attempt(FunctionCall.of, function, args, self.is_guarded)
                step = self._attempt(
                    self._builder.begin, call, own_schema(f"{function.__name__}.apply"), {"tensors": tensors}, []
                )
            self._in_function = True
            try:
                result = apply(*pinned(args), **kwargs)
            finally:
                self._in_function = False
            if any(made is given for made in tensors_in(result) for given in tensors):
                self.give_up(f"{function.__name__} changes an argument in place")
            if step is not None:
                step.autocast = current_autocast()
                with torch._C._DisableTorchDispatch():
                    self._attempt(self._finish, step, tensors, result)
        return result

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.failure else action(*args)
        except Unsupported as reason:
            self.failure = type(reason)(f"{reason} (at {users_line()})")
            return None

    @contextlib.contextmanager
    def _reentered(self, autocast: Autocast) -> Iterator[None]:
        with self, as_if_unobserved(autocast):
            yield

    def _prepare_for_effects(self, schema: Schema, named: dict[str, Any]) -> list[torch.Tensor]:
        """Returns the tensors that the call will write."""
        if schema.effectful:
            self.give_up(f"the model calls {schema.name}, whose effect cannot be recorded")
        if schema.random:
            self._journal.before_drawing()
        if any(isinstance(value, torch.Generator) for value in named.values()):
            self.give_up("the model gives an operator a Generator, whose state cannot be guarded")
        if not schema.written and not schema.statistics:
            return []
        training = named.get("training", named.get("use_input_stats", "update" in schema.name))
        written = tensors_in([named.get(name) for name in schema.written + (schema.statistics if training else ())])
        for tensor in written:
            if (node := self._builder.known(tensor)) is not None and node.root in self._spared:
                self.read_layout()
            if node is not None and node.root in self.idle:
                raise NeedsPlainDropout
            if self.is_outside(tensor):
                self._journal.before_writing(tensor)
        return written

    def _rewrite(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any], autocast: Autocast) -> Any:
        if name in VIEWS:
            with self._reentered(autocast), observing(self):
                views = VIEWS[name](*args, **kwargs)
            if views is not None:
                run()  # For PyTorch's own checks.
            return views
        result = run()
        with self._reentered({}), observing(self):
            ours = COMPUTATIONS[name](*args, **kwargs)
        return None if ours is None else self._standing_for(result, ours)

    def _standing_for(self, result: Any, ours: Any) -> Any:
        """Returns PyTorch's result, which from now on is the node of the rewrite's."""
        theirs = leaves_of(result)[0]
        if (node := self._builder.known(ours)) is not None and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape):
            node.strides, node.requires_grad = theirs.stride(), theirs.requires_grad
            self._builder.rename(theirs, node)
        return result

    def _add_constant(self, tensor: torch.Tensor) -> None:
        """Records torch.tensor(...) as a constant, since its Python values are guarded. Each call gets a copy."""
        constant, clone = tensor.clone(), torch.ops.aten.clone.default
        self._builder.add_input(constant, parameter=True)
        self._builder.finish(self._builder.begin(clone, schema_of(clone), {"self": constant}, []), [constant], tensor)

    def _reshape_in_place(self, func: Any, schema: Schema, args: Any, run: Callable[[], Any]) -> Any:
        """Records an in-place reshape, such as `squeeze_`, by making the tensor a view of its old node."""
        node = self._builder.known(args[0])
        if schema.name not in _RESHAPES or node is None or node.root.step is None:
            self.give_up(f"the model changes a tensor's shape or memory in place, with {schema.name}")
        else:
            functional = getattr(getattr(torch.ops.aten, _RESHAPES[schema.name]), func._overloadname, None)
            functional = functional or torch.ops.aten.transpose.int
            if (view := self._builder.known(self._dispatch(functional, args, {}))) is not None:
                self._builder.rename(args[0], view)
        return run()

    def _decompose(
        self, step: Step, tensors: list[torch.Tensor], args: Any, kwargs: dict[str, Any], autocast: Autocast
    ) -> tuple[Any, bool]:
        """Runs a composite as its parts. If they cannot stand for it, they are discarded, and it stays one call."""
        steps, first = self._graph.steps, len(self._graph.steps)
        reads_layout = self._graph.reads_layout
        with self._reentered(autocast):
            given = {name: plain(value) for name, value in kwargs.items()}
            result = step.func._op_dk(DispatchKey.CompositeImplicitAutograd, *plain(args), **given)
        results = [self._builder.known(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves_of(result)]
        if self.failure is None and _stands_for(steps[first:], step, results):
            if not step.schema.pointwise:  # C++ has used the sizes as they are.
                pinned([self._builder.sizes_of(node) for node in step.operands], step.schema.name)
            pinned([args, [*kwargs.values()]], step.schema.name)
            for part in steps[first:]:
                part.part_of = step.schema.name
            return result, True
        del steps[first:]
        self.failure, self._graph.reads_layout = None, reads_layout
        for tensor, node in zip(tensors, step.operands, strict=True):
            self._builder.rename(tensor, node)
        return result, False

    def _note_layout(self, step: Step, named: dict[str, Any], result: Any) -> None:
        name = step.schema.name
        if name in ("aten::contiguous", "aten::to") and result is named["self"] and self._graph.steps[-1:] == [step]:
            self.spared_a_copy(result)
        elif name in ("aten::empty_strided", "aten::new_empty_strided"):
            if dense_order(result.shape, result.stride()) is None:
                step.fallback = "tensors with gaps are not supported"
        elif name == "aten::_pad_packed_sequence":
            step.extras = {"batch": result[1].numel()}
        elif "as_strided" in name:
            self.read_layout()
            if name == "aten::as_strided" and step.fallback is None:
                _place_in_source(step, named["self"], result)


def _place_in_source(step: Step, source: torch.Tensor, view: torch.Tensor) -> None:
    order, offset = dense_order(source.shape, source.stride()), int(view.storage_offset() - source.storage_offset())
    if order is None or offset < 0 or offset + span_of(view) > source.numel():
        step.fallback = "it reaches outside its argument"
    else:
        step.extras = {"order": order, "storage_offset": offset}


def _stands_for(parts: list[Step], whole: Step, results: list[Node | None]) -> bool:
    """Whether the parts can replace the whole. Not if one falls back, or if C++ may have accessed memory directly."""
    used = {*results, *(node for part in parts for node in part.operands)}
    written = {node.root for part in parts for node in part.writes}
    blanks = [part.results[0] for part in parts if "empty" in part.schema.name]
    return (
        None not in results
        and not any(part.fallback or part.values for part in parts)
        and all(node in used for node in whole.operands)
        and all(node in written or 0 in node.shape for node in blanks)
    )
