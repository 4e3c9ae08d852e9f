"""sol.onnx.InferenceSession, which stands where a program had onnxruntime.InferenceSession."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sol._core.options import Options, checked_options
from sol.onnx import runtime

from . import errors
from .binding import IOBinding, ort_value
from .engines import CompiledEngine, EagerEngine, engine_for
from .header import ModelMetadata, NodeArg
from .interface import OrtValue, RunOptions, SessionOptions
from .profiling import Profile
from .providers import requested

Provider = str | tuple[str, dict[Any, Any]]


class InferenceSession(runtime.base_for("InferenceSession")):  # type: ignore[misc]
    """Runs an ONNX model on compiled kernels. docs/onnx.md lists where it differs from ONNX Runtime's class.

    sol.onnx.install lends the public methods to ONNX Runtime's class, so they use no other method of this one.
    """

    _sol: CompiledEngine | EagerEngine
    _sol_profile: Profile | None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, bytes, os.PathLike)):
            raise TypeError(f"a session takes a model's path or its bytes, not {path_or_bytes!r:.80}")
        if sess_options is not None and not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options takes SessionOptions, not {sess_options!r:.80}")
        # Libraries read these private attributes of ONNX Runtime's class.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._enable_fallback = int(kwargs.get("enable_fallback", 1)) == 1
        options: Options = kwargs.pop("_sol_options", None) or checked_options(None, None)
        self._sol_arguments = sess_options, options, kwargs
        profiles = self._sess_options.enable_profiling
        profile = self._sol_profile = Profile(self._sess_options.profile_file_prefix) if profiles else None
        self._profiling_start_time_ns = profile.start if profile else 0
        InferenceSession.set_providers(self, providers, provider_options)
        if profile:
            profile.add("session_initialization", profile.start)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """Loads the model again, for those providers."""
        settings, options, more = self._sol_arguments
        model = self._model_path if self._model_path is not None else self._model_bytes or b""
        engine = self._sol = engine_for(model, settings, requested(providers, provider_options), options, more)
        self._sol_explain = engine.explain
        self._inputs_meta, self._outputs_meta, self._model_meta = engine.inputs, engine.outputs, engine.metadata
        self._providers, self._provider_options = list(engine.providers), engine.providers

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs of those names, or all of them if there are none."""
        if (profile := self._sol_profile) is None:
            return self._sol.run(output_names, input_feed, run_options)
        start = time.time_ns()
        results = self._sol.run(output_names, input_feed, run_options)
        profile.add("model_run", start)
        return results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, and calls `callback` with the results, `user_data` and the text of any error."""
        feed = dict(input_feed)
        required = [port.name for port in self._sol.inputs if not port.type.startswith("optional")]
        if missing := [name for name in required if name not in feed]:
            raise ValueError(f"the feed lacks the inputs {missing}, and has {list(feed)}")

        def work() -> None:
            try:
                results, complaint = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                results, complaint = [], str(error) or repr(error)
            callback(results, user_data, complaint)

        threading.Thread(target=work, name="sol-run-async").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        if isinstance(self._sol, EagerEngine):
            return self._sol.call("run_with_ort_values", output_names, input_dict_ort_values, run_options)
        return list(map(ort_value, InferenceSession.run(self, output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not hasattr(iobinding, "_sol") or iobinding._sol.session is not self:
            raise ValueError("this binding is another session's; make one with io_binding()")
        start = time.time_ns()
        iobinding._sol.run(run_options)
        if self._sol_profile is not None:
            self._sol_profile.add("model_run", start)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._sol.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._sol.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._sol.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._sol.metadata

    def get_providers(self) -> list[str]:
        return list(self._sol.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._sol.providers

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def enable_fallback(self) -> None:
        """This is ONNX Runtime's retry on the CPU after a provider has failed. `strict` governs SOL's fallbacks."""
        self._enable_fallback = True
        if isinstance(self._sol, EagerEngine):
            self._sol.eager.session.enable_fallback()

    def disable_fallback(self) -> None:
        self._enable_fallback = False
        if isinstance(self._sol, EagerEngine):
            self._sol.eager.session.disable_fallback()

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, which is empty if the session is not profiling."""
        profile, self._sol_profile = self._sol_profile, None
        if isinstance(self._sol, EagerEngine):
            return str(self._sol.eager.session.end_profiling())
        return profile.write() if profile else ""


def _refuse_the_rest(ours: type) -> None:
    """The other methods of ONNX Runtime's class would fail for lack of its private state."""

    def refusal(name: str) -> Callable[..., Any]:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            raise errors.NotImplemented(f"SOL's {ours.__name__} lacks {name}")

        return refuse

    for name in dir(ours):
        if not name.startswith("_") and name not in vars(ours):
            setattr(ours, name, refusal(name))


_refuse_the_rest(InferenceSession)
_refuse_the_rest(IOBinding)
