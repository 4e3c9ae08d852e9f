"""The members of torch.Tensor that tell Python about a tensor without dispatching an operator.

While any thread records, they are replaced by versions that consult that thread's recorder. Other threads pass through.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from sol import _native
from sol._core.guards.snapshots import UNLESS, Snapshot, of_item, of_members
from sol.pytorch.graph.symbolic import is_symbolic, node_of, pinned

_MOST_VALUES_LISTED = 64
_ESCAPES = ("numpy", "data_ptr", "untyped_storage", "__dlpack__", "__repr__", "apply_", "register_hook", "retain_grad")
_LAYOUT_READS = ("stride", "storage_offset", "is_contiguous", "dim_order")
# What Python can learn of a tensor that neither its key nor its plan checks.
_FACTS = ("_version", "grad", "is_leaf", "retains_grad", "_base")
_CONVERSIONS = ("__index__", "__int__", "__float__", "__bool__", "__complex__", "item")
_BASE: Any = torch._C.TensorBase


class Observer(Protocol):
    values_read: int

    def saw_error(self) -> None: ...
    def read_layout(self) -> None: ...
    def read_fact(self, tensor: torch.Tensor, name: str) -> None: ...
    def varies(self, tensor: torch.Tensor) -> bool: ...
    def spared_a_copy(self, tensor: torch.Tensor) -> None: ...
    def made_unversioned(self, tensor: torch.Tensor) -> None: ...
    def pushed_saving_hook(self, pack: Any) -> None: ...
    def popped_saving_hook(self) -> None: ...
    def sizes_of(self, tensor: torch.Tensor) -> tuple[Any, ...]: ...
    def give_up(self, reason: str) -> None: ...
    def call_function(self, function: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


class _Current(threading.local):
    observer: Observer | None = None


current = _Current()
_lock = threading.Lock()
_threads: list[Observer] = []
_undo = contextlib.ExitStack()
_originals: list[Snapshot] = []  # Snapshots of all that _install() patches, from before it last did so.


def _shape(tensor: torch.Tensor) -> Any:
    observer = current.observer
    return _BASE.shape.__get__(tensor) if observer is None else torch.Size(observer.sizes_of(tensor))


def _size(tensor: torch.Tensor, dim: Any = None) -> Any:
    if current.observer is None:
        return _BASE.size(tensor) if dim is None else _BASE.size(tensor, dim)
    return _shape(tensor) if dim is None else current.observer.sizes_of(tensor)[dim]


def _numel(input: torch.Tensor) -> Any:
    return _BASE.numel(input) if current.observer is None else math.prod(current.observer.sizes_of(input))


def _contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _BASE.contiguous(tensor, *args, **kwargs)
    if current.observer is not None and result is tensor:
        current.observer.spared_a_copy(tensor)
        if current.observer.varies(tensor):  # PyTorch dispatched nothing, but at other sizes it may have to copy.
            torch.ops.aten.contiguous.default(tensor, *args, **kwargs)
    return result


def _tolist(tensor: torch.Tensor) -> Any:
    """A few integers are read one by one, so that the plan checks each."""
    if current.observer is None or tensor.is_floating_point() or _BASE.numel(tensor) > _MOST_VALUES_LISTED:
        return _escaping("tolist", _BASE.tolist)(tensor)
    return [_tolist(row) for row in tensor.unbind()] if tensor.dim() > 0 else tensor.item()


def _reading_layout(member: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        if current.observer is not None:
            current.observer.read_layout()
        return member(*args, **kwargs)

    return method


def _converting(member: Callable[..., Any]) -> Callable[..., Any]:
    """torch.tensor([a, b]) reads its tensors with dispatch modes turned off."""

    def method(tensor: torch.Tensor) -> Any:
        observer = current.observer
        before = observer and observer.values_read
        number = member(tensor)
        if observer is not None and observer.values_read == before:
            observer.give_up("the model makes a tensor from a list of tensors; torch.stack can be compiled")
        return number

    return method


def _escaping(name: str, member: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        observer = current.observer
        if observer is not None:
            observer.give_up(f"the model uses Tensor.{name}, whose effect cannot be recorded")
        with observing(None):
            return member(*args, **kwargs)

    return method


def _fact(name: str) -> property:
    member = getattr(torch.Tensor, name)

    def get(tensor: torch.Tensor) -> Any:
        if (observer := current.observer) is not None:
            with observing(None):
                observer.read_fact(tensor, name)
        return member.__get__(tensor)

    return property(get, _escaping(name, member.__set__), _escaping(name, member.__delete__))


def _data(tensor: torch.Tensor) -> torch.Tensor:
    data: torch.Tensor = _BASE.data.__get__(tensor)
    if current.observer is not None:
        current.observer.made_unversioned(data)
    return data


def _is_checkpoints_own(kind: type) -> bool:
    """The function with which older releases save a checkpoint's inputs, or its node. It gets no gradient."""
    function = getattr(kind, "_forward_cls", kind)
    return (function.__module__, function.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")


def _grad_fn(tensor: torch.Tensor) -> Any:
    """The model may hang hooks on it."""
    node = _BASE.grad_fn.__get__(tensor)
    if node is not None and current.observer is not None and not _is_checkpoints_own(type(node)):
        current.observer.give_up("the model uses Tensor.grad_fn, as backward hooks do")
    return node


def _applying(member: Any) -> Any:
    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        observer, bound = current.observer, member.__get__(None, function)
        tracked = torch.is_grad_enabled() and any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in (*args, *kwargs.values())
        )
        if observer and tracked and not _is_checkpoints_own(function):
            return observer.call_function(function, bound, args, kwargs)
        return bound(*args, **kwargs)

    return classmethod(apply)


def _dimensions_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def _indexing(member: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch drops a slice such as ``[:5]`` if the dimension is short at the time, so slices are applied here."""

    def checked(*args: Any) -> Any:
        try:
            return member(*args)
        except Exception:  # An index is checked against the size before any operator is dispatched.
            if current.observer is not None:
                current.observer.saw_error()
            raise

    def method(tensor: torch.Tensor, index: Any, *value: Any) -> Any:
        if current.observer is None or not isinstance(index, (tuple, slice)):
            return checked(tensor, pinned(index), *value)
        items = list(index) if isinstance(index, tuple) else [index]
        taken = [_dimensions_taken(item) for item in items]
        axis = 0
        for position, item in enumerate(items):
            if item is Ellipsis:
                axis += tensor.dim() - sum(taken)
            elif isinstance(item, slice) and sum(taken) <= tensor.dim():
                bounds = [int(n) if isinstance(n, torch.Tensor) else n for n in (item.start, item.stop, item.step)]
                if any(bound is not None for bound in bounds):
                    tensor = torch.ops.aten.slice.Tensor(
                        tensor, axis, *bounds[:2], 1 if bounds[2] is None else bounds[2]
                    )
                    items[position] = slice(None)
            axis += taken[position]
        return checked(tensor, tuple(pinned(items)), *value)

    return method


def _replacements() -> dict[str, Any]:
    tensor: Any = torch.Tensor
    return {
        "shape": property(_shape),
        "grad_fn": property(_grad_fn),
        "size": _size,
        "numel": _numel,
        "nelement": _numel,
        "nbytes": property(lambda self: _numel(self) * self.itemsize),
        "contiguous": _contiguous,
        "tolist": _tolist,
        "data": property(_data, _escaping("data", tensor.data.__set__)),
        "__len__": lambda self, length=tensor.__len__: (
            length(self) if current.observer is None else pinned(_size(self, 0), "len() or a loop over a tensor")
        ),
        "__getitem__": _indexing(tensor.__getitem__),
        "__setitem__": _indexing(tensor.__setitem__),
        **{name: _fact(name) for name in _FACTS},
        **{name: _reading_layout(getattr(tensor, name)) for name in _LAYOUT_READS},
        **{name: _converting(getattr(tensor, name)) for name in _CONVERSIONS},
        **{name: _escaping(name, getattr(tensor, name)) for name in _ESCAPES},
    }


def _follow_saving_hooks() -> None:
    autograd: Any = torch._C._autograd
    push, pop = autograd._push_saved_tensors_default_hooks, autograd._pop_saved_tensors_default_hooks

    def push_and_tell(pack: Any, unpack: Any) -> None:
        push(pack, unpack)
        if current.observer is not None:
            current.observer.pushed_saving_hook(pack)

    def pop_and_tell() -> None:
        pop()
        if current.observer is not None:
            current.observer.popped_saving_hook()

    for original, replacement in ((push, push_and_tell), (pop, pop_and_tell)):
        _undo.callback(setattr, autograd, original.__name__, original)
        setattr(autograd, original.__name__, replacement)


def _pad_packed(data: Any, batch_sizes: Any, batch_first: bool, padding: Any, length: Any) -> Any:
    """PyTorch's takes the length as a plain integer, which would fix it. 0 stands for the longest sequence's."""
    longest = batch_sizes.size(0)
    if is_symbolic(length) and is_symbolic(longest) and node_of(length).expression == node_of(longest).expression:
        length = 0
    return torch._pad_packed_sequence(data, batch_sizes, batch_first, padding, length)


def unpatched_members() -> list[Snapshot]:
    """Snapshots that break if the user replaces a member of Tensor. They are suspended while a thread records."""
    return [(UNLESS, _threads, (snapshot,)) for snapshot in _originals]


def _install() -> None:
    _originals[:] = of_members(torch.Tensor), of_members(torch.nn.Parameter), of_item(vars(torch), "numel")
    for name, replacement in _replacements().items():
        _undo.callback(_native.set_member, torch.Tensor, name, vars(torch.Tensor).get(name))
        _native.set_member(torch.Tensor, name, replacement)
    apply = vars(torch.autograd.Function)["apply"]
    _undo.callback(_native.set_member, torch.autograd.Function, "apply", apply)
    _native.set_member(torch.autograd.Function, "apply", _applying(apply))
    _undo.callback(setattr, torch, "numel", torch.numel)
    torch.numel = _numel  # type: ignore[assignment]
    _undo.callback(delattr, torch._VF, "_pad_packed_sequence")
    vars(torch._VF)["_pad_packed_sequence"] = _pad_packed
    _follow_saving_hooks()


class observing:
    """Makes `observer` this thread's for a while. With None, the recorder's own code sees plain sizes."""

    def __init__(self, observer: Observer | None) -> None:
        self._observer = observer

    def __enter__(self) -> None:
        self._observer, current.observer = current.observer, self._observer

    def __exit__(self, *_error: object) -> None:
        current.observer = self._observer


@contextlib.contextmanager
def intercepting(observer: Observer) -> Iterator[None]:
    with _lock:
        if not _threads:
            _install()
        _threads.append(observer)
    try:
        with observing(observer):
            yield
    finally:
        with _lock:
            _threads.remove(observer)
            if not _threads:
                _undo.close()
