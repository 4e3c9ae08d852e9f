"""What is particular to TensorFlow and Keras in watching a trace."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from sol._core.guards.conditions import Conditions
from sol._core.guards.framework import Framework
from sol._core.guards.shadows import SHADOWS
from sol._core.guards.snapshots import DICT, can_be_restored, changed_keys, equivalent, first_change, restore
from sol._core.guards.watch import MUTE, Abandoned, Watch

from .host import unconverted

_AUTOGRAPH = "tensorflow.python.autograph"
_GLOBAL_STATE = "keras.src.backend.common.global_state"
_UNREAD = """_called _dropout_mask _inbound_nodes _loss_ids _losses _outbound_nodes _parent_path
_recurrent_dropout_mask"""
TENSORFLOW = Framework(
    package="keras",
    tensors=(tf.Tensor, tf.Variable),
    layers=(tf.__internal__.tracking.AutoTrackable,),
    atoms=frozenset({tf.DType}),
    bookkeeping=(
        _GLOBAL_STATE,
        "keras.src.backend.common.keras_tensor",
        "keras.src.ops.node",
        "keras.src.utils.tracking",
    ),
    unread=frozenset(_UNREAD.split()),
    machinery=frozenset({"absl", "gast", "google", "ml_dtypes", "optree", "tensorflow", "tree", "wrapt"}),
    wrapped=("__wrapped__", "_storage"),
    callers=frozenset(
        {
            (f"{_AUTOGRAPH}.impl.api", "converted_call"),
            (f"{_AUTOGRAPH}.impl.api", "_call_unconverted"),
            (f"{_AUTOGRAPH}.operators.py_builtins", "_py_print"),
        }
    ),
)

_UNWATCHED = {
    (f"{_AUTOGRAPH}.impl.api", "_convert_actual"),
    # A tf.function inside the model keeps its first trace, with SOL or without.
    ("tensorflow.python.eager.polymorphic_function.tracing_compilation", "trace_function"),
}
_BUILDS = ("keras.src.layers.layer", "_build_from_call_spec"), ("keras.src.layers.layer", "build_wrapper")

for _shadow in SHADOWS.values():
    unconverted(_shadow)


class TracingWatch(Watch):
    """For one run of the model's Python."""

    def __init__(self, arguments: Sequence[Any], may_last: bool, may_create: bool) -> None:
        """The run is abandoned before an effect that cannot be undone unless it `may_last`, and before it makes a
        variable unless it `may_create`.
        """
        super().__init__(TENSORFLOW, self._note, arguments)
        self.lasting: str | None = None
        self.has_built = False  # Keras has made a layer's weights, which cannot be undone.
        self._may_last = may_last
        self._may_create = may_create

    @contextlib.contextmanager
    def tracing(self, *roots: Any) -> Iterator[None]:
        self.state.follow(*roots)
        with tf.variable_creator_scope(self._create), self.running():
            yield

    def on_code(self, frame: types.FrameType) -> int:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        self.has_built |= place in _BUILDS
        return MUTE if place in _UNWATCHED or place in _BUILDS else super().on_code(frame)

    def layers_in(self, layer: Any) -> list[Any]:
        return list(layer._flatten_layers()) if hasattr(type(layer), "_flatten_layers") else [layer]

    def change(self) -> tuple[str | None, bool]:
        """The name of something that the run has changed, and whether it has stored a tensor of its graph."""
        stored: list[Any] = []

        def settle(old: Any, new: Any) -> Any:
            stored.append(new)
            return old if equivalent(old, new) else new

        layers, unread = self.state.closed_layers(), TENSORFLOW.unread
        counted = [
            snapshot
            for snapshot in self.state.snapshots
            if snapshot[0] != DICT or id(snapshot[1]) not in layers or not unread.issuperset(changed_keys(snapshot))
        ]
        name = first_change(counted, settle)
        return name, any(map(tf.is_symbolic_tensor, tf.nest.flatten(stored)))

    def undo(self) -> None:
        if not self.has_built and can_be_restored(self.state.snapshots):
            self.undo_draws()
            restore(self.state.snapshots)

    def guards(self) -> Conditions:
        if "global_seed_generator" in self.state.names:  # keras.utils.set_random_seed replaces it.
            read = sys.modules[_GLOBAL_STATE].get_global_attribute
            self.guard_getter(functools.partial(read, "global_seed_generator"))
        return Conditions(self.conditions(), self.state.names - TENSORFLOW.unread, self.state.closed_layers())

    def _note(self, reason: str) -> None:
        self.lasting = self.lasting or reason
        if not self._may_last:
            raise Abandoned

    @unconverted
    def _create(self, create: Callable[..., Any], **settings: Any) -> Any:
        """tf.function would trace twice, and drop what else the first run did to variables."""
        if not tf.executing_eagerly() and not self._may_create:
            raise Abandoned
        return create(**settings)
