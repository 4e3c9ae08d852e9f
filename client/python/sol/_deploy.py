"""sol.deploy. docs/deployment.md describes what it writes."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _native
from ._adapters import adapter_for
from ._core import frameworks, log
from ._core.choices import unknown
from ._core.config import config
from ._core.exported import Exported
from ._core.options import Examples, Options, checked_examples, checked_options
from ._core.request import Narration, Settings, native_request
from ._determinism import Determinism
from .device import command_of

_PARAMETERS = ("device", "name", "path", "determinism", "vdims", "static", "threads", "system", "via", "shapes")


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
        model: As for sol.optimize. Its weights are taken as they are now.
        args: Example inputs. Their tensors become the library's inputs, and all else is fixed.
        kwargs: Example keyword inputs.
        device: A name or a target, or several for the library to choose from, as in ``"x86:avx512+avx2"``. By default,
            the one that sol.device.set has chosen.
        name: Of its files and symbols, as far as C allows. By default, the model's.
        path: The folder.
        determinism: As for sol.optimize.
        vdims: As for sol.optimize. No other dimension can become variable later.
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
    exported = _exported(
        model, checked_examples(args, kwargs), fwargs.get("shapes"), checked_options(vdims, determinism)
    )
    request = native_request(exported.about, Settings.current(1, exported.determinism))
    if name is None:
        name = Path(model).stem if isinstance(model, (str, os.PathLike)) else exported.about.name
    title = name.encode(errors="replace").decode()
    text = _native.deploy(
        exported.network, title, folder, destination, bool(static), request, Narration(exported.about, False, None)
    )
    description = json.loads(text)
    log.info(f"deployed {title} for {', '.join(description['targets'])} as {folder / description['library']}")
    for port in description["inputs"]:
        log.info(f"  {port['name']}: {port['dtype']}[{', '.join(map(str, port['shape']))}]")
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


def _exported(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    model = frameworks.original_of(getattr(model, "_orig_mod", model))  # torch.compile sets _orig_mod.
    home = type(model).__module__
    if home.startswith("sol.") and ".foreign" in home:
        raise _native.Error("a model that has changed its framework cannot be deployed; deploy its original")
    source = "onnx" if home.startswith("sol.onnx") else frameworks.framework_of(model, examples, True) or "numpy"
    return adapter_for(source).export(model, examples, None if any(examples) else shapes or {}, options)
