"""SOL makes neural networks run faster, and compiles each one once per machine: ``model = sol.optimize(model)``."""

from . import _log as _log  # Checks SOL_LOG.
from . import cache
from ._config import config
from ._inventory import devices, plugins
from ._native import Error
from ._native import version as __version__
from ._optimize import optimize
from ._stats import stats

compile = optimize

__all__ = ["Error", "__version__", "cache", "compile", "config", "devices", "optimize", "plugins", "stats"]
