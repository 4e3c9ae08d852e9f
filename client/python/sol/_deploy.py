"""sol.deploy. docs/deployment.md describes what it writes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from . import _native
from ._adapters import adapter_for
from ._calibrate import quantization_of
from ._core import frameworks, log
from ._core.choices import unknown
from ._core.config import config
from ._core.exported import EntryPoint
from ._core.options import Examples, Options, checked_examples, checked_options
from ._core.request import Narration, Settings, native_request
from ._determinism import Determinism
from .device import command_of

_PARAMETERS = ("device", "name", "path", "determinism", "vdims", "static", "threads", "system", "via", "shapes")


@dataclass(frozen=True, eq=False)
class Method:
    """One of a library's functions, for sol.deploy. Its fields are as that function's arguments of the same names."""

    model: Any
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    vdims: Sequence[bool] | None = None
    shapes: Any = None


def deploy(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | Sequence[str] | None = None,
    name: str | None = None,
    path: str | os.PathLike[str] = ".",
    determinism: Determinism | None = None,
    vdims: Sequence[bool] | None = None,
    static: bool = False,
    threads: int | None = None,
    system: str | None = None,
    via: str | Sequence[str] | None = None,
    **fwargs: Any,
) -> Path:
    """Writes a model as a C library that needs no Python and no daemon. Returns its description's path, for sol.load.

    Args:
        model: As for sol.optimize, or a dict with a sol.Method for each name. Its weights are taken as they are now.
            The tensors that a PyTorch model writes become the library's state, which starts from their present values.
        args: Example inputs. Their tensors become the library's inputs, and all else is fixed.
        kwargs: Example keyword inputs.
        device: A name or a target, or several for the library to choose from, as in ``"x86:avx512+avx2"``. By default,
            the one that sol.device.set has chosen.
        name: Of its files and symbols, as far as C allows. By default the model's, or "model" for a dict.
        path: The folder.
        determinism: As for sol.optimize.
        vdims: As for sol.optimize. No other dimension can become variable later. A Method may have its own.
        static: Whether to write a static library in place of a shared one.
        threads: What a processor's kernels are divided for.
        system: "x86_64-linux", "aarch64-linux" or "android", if the device does not say.
        via: A command that leads to a machine with that device, to tune there and to use the records from there.
        fwargs: ``shapes``, as for sol.optimize.
    """
    fwargs = {**fwargs.pop("fwargs", {}), **fwargs}
    for key in fwargs.keys() - {"shapes"}:
        raise TypeError(unknown("argument", key, _PARAMETERS))
    if not isinstance(name, str | None):
        raise TypeError(f"a name is text, not {name!r:.80}")
    folder, destination = Path(path), _destination(device, system, via, threads)
    examples, options = checked_examples(args, kwargs), checked_options(vdims, determinism)
    entries = _entry_points(model, examples, fwargs.get("shapes"), options)
    exported = adapter_for(_framework_of(entries)).export(entries)
    if name is None and entries[0].name:
        name = "model"
    elif name is None:
        name = Path(model).stem if isinstance(model, (str, os.PathLike)) else exported.about.name
    title = name.encode(errors="replace").decode()
    about = replace(exported.about, name=title) if entries[0].name else exported.about
    settings = Settings.current(1, exported.determinism).tuning_first()
    request, narration = native_request(about, settings), Narration(about, settings, None)
    text = _native.deploy(exported.module, title, folder, destination, bool(static), request, narration)
    description = json.loads(text)
    log.info(f"deployed {title} for {', '.join(description['targets'])} as {folder / description['library']}")
    _log_ports(description)
    return folder / f"{description['name']}.json"


def _destination(device: object, system: object, via: object, threads: object) -> _native.Destination:
    chosen, index = config.planning.placement, 0
    if device is None:
        # A local device is passed by name, since only the daemon knows which target its architecture is.
        named = {target for plugin in json.loads(_native.plugins()) for target in plugin.get("targets", "").split()}
        device = chosen.device if chosen.device in named else chosen.device.partition(":")[0]
        via, index = via or chosen.via or None, chosen.number
    devices = list(device) if isinstance(device, (list, tuple)) else [device]
    if not all(isinstance(each, str) for each in devices) or not isinstance(system, str | None):
        raise TypeError(f"a device and a system go by their names, and not by {device!r:.80} and {system!r:.80}")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 4096):
        raise ValueError(f"threads takes a whole number from 1 to 4096, not {threads!r:.80}")
    return _native.Destination(
        ",".join(map(str, devices)), system or "", "" if via is None else command_of(via), index, threads or 0
    )


def _entry_points(model: Any, examples: Examples, shapes: Any, options: Options) -> list[EntryPoint]:
    if isinstance(model, Method):
        raise TypeError('a sol.Method needs a name, as in sol.deploy({"forward": method})')
    if type(model) is not dict:
        return [_entry_point("", model, examples, shapes, options)]
    if any(examples) or shapes is not None:
        raise TypeError("each method has its own examples or shapes; give them to sol.Method")
    if not model:
        raise ValueError("a library needs at least one method")
    entries = []
    for name, method in model.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a method's name is text that is not empty, not {name!r:.80}")
        if not isinstance(method, Method):
            raise TypeError(
                f"the method {name!r:.80} is a {type(method).__name__}; give sol.Method(function, examples)"
            )
        own = options if method.vdims is None else checked_options(method.vdims, options.determinism)
        given = checked_examples(method.args, method.kwargs)
        entries.append(_entry_point(name.encode(errors="replace").decode(), method.model, given, method.shapes, own))
    return entries


def _entry_point(name: str, model: Any, examples: Examples, shapes: Any, options: Options) -> EntryPoint:
    options = options._replace(quantization=quantization_of(model) or options.quantization)
    model = frameworks.original_of(getattr(model, "_orig_mod", model))  # torch.compile sets _orig_mod.
    return EntryPoint(name, model, examples, None if any(examples) else shapes or {}, options)


def _framework_of(entries: list[EntryPoint]) -> str:
    found: dict[str, str] = {}  # A method's name for each framework.
    for entry in entries:
        home = type(entry.model).__module__
        if home.startswith("sol.") and ".foreign" in home:
            raise _native.Error("a model that has changed its framework cannot be deployed; deploy its original")
        own = "onnx" if home.startswith("sol.onnx") else frameworks.framework_of(entry.model, entry.examples, True)
        if own is not None:
            found.setdefault(own, entry.name)
    if len(found) > 1:
        listed = " and ".join(f"{name!r:.80} is of {framework}" for framework, name in found.items())
        raise _native.Error(f"a library's methods are of one framework, but {listed}")
    return next(iter(found), "numpy")


def _log_ports(description: dict[str, Any]) -> None:
    groups = [(f"{method['name']}: ", method["inputs"]) for method in description.get("methods", ())]
    for prefix, ports in [("", description.get("inputs", ())), *groups, ("state: ", description.get("state", ()))]:
        for port in ports:
            log.info(f"  {prefix}{port['name']}: {port['dtype']}[{', '.join(map(str, port['shape']))}]")
