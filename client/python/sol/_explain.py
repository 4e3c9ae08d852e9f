"""sol.explain: what SOL has made of a model."""

import sys
from typing import Any

from ._core.explanation import Explanation


def explain(model: Any) -> Explanation:
    """The kernels, schedules, times and fallbacks of a model from ``sol.optimize``. Print the result, or read it."""
    if isinstance(found := getattr(model, "_sol_explain", lambda: None)(), Explanation):
        return found
    if "sol.pytorch.wrappers" in sys.modules:  # An optimized module has no attribute that its original lacks.
        from sol.pytorch.dispatch.explanation import explanation_of
        from sol.pytorch.wrappers import dispatcher_in

        if (dispatcher := dispatcher_in(model)) is not None:
            return explanation_of(dispatcher)
    raise TypeError(f"sol.explain takes what sol.optimize has returned, not this {type(model).__name__}")
