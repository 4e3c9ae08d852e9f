"""The files that the peers' quantizers make of a model. They take minutes, and so are kept in the build folder."""

import functools
import logging
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .subjects import Batch, Subject, one_by_one

FOLDER = Path(__file__).parents[2] / "build/quantised"
CALIBRATION_SAMPLES = 24
GROUP = 32  # Of 4-bit weights, as in SOL.

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing OpenVINO reports that to Intel.


def calibration_of(subject: Subject) -> list[Batch]:
    """The same for every quantizer."""
    return one_by_one(subject.samples(CALIBRATION_SAMPLES, 1))


def _kept(suffix: str) -> Callable[[Callable[["Files", str], None]], Callable[["Files"], str]]:
    def decorate(write: Callable[["Files", str], None]) -> Callable[["Files"], str]:
        @functools.wraps(write)
        def path_of(files: "Files") -> str:
            path = FOLDER / files.name / f"{write.__name__}{suffix}"
            if not (done := path.with_suffix(".done")).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(files, str(path))
                done.touch()
            return str(path)

        return path_of

    return decorate


class Files:
    """Each method gives a file's path."""

    def __init__(self, name: str, subject: Subject) -> None:
        self.name, self.subject = name, subject
        self._inputs = ["input_ids", "attention_mask"] if subject.reads_text else ["pixels"]

    @_kept(".onnx")
    def floats(self, path: str) -> None:
        from onnxruntime.quantization.shape_inference import quant_pre_process

        axes = {name: {0: "batch"} for name in self._inputs}
        model, examples = self.subject.model, self.subject.samples(2, 0)
        torch.onnx.export(model, examples, path, input_names=self._inputs, dynamic_axes=axes, dynamo=False)
        quant_pre_process(path, path, skip_symbolic_shape=True)

    @_kept(".onnx")
    def ort_dynamic(self, path: str) -> None:
        from onnxruntime import quantization

        quantization.quantize_dynamic(self.floats(), path, per_channel=True)

    @_kept(".onnx")
    def ort_static(self, path: str) -> None:
        """In the QDQ form, with u8 activations, which both runtimes run fastest."""
        from onnxruntime import quantization

        reader = types.SimpleNamespace(get_next=functools.partial(next, iter(self._feeds()), None))
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        only = ["MatMul"] if self.subject.reads_text else None  # It would round masks and positions too.
        quantization.quantize_static(self.floats(), path, reader, op_types_to_quantize=only, **options)

    @_kept(".onnx")
    def ort_int4(self, path: str) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.disable(logging.INFO)
        quantizer = MatMulNBitsQuantizer(self.floats(), block_size=GROUP, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(path)

    @_kept(".xml")
    def nncf_static(self, path: str) -> None:
        import nncf

        attends = any("Attention" in type(module).__name__ for module in self.subject.model.modules())
        kind = nncf.ModelType.TRANSFORMER if attends else None
        self._with_nncf(path, lambda model: nncf.quantize(model, nncf.Dataset(self._feeds()), model_type=kind))

    @_kept(".xml")
    def nncf_int4(self, path: str) -> None:
        import nncf

        mode = nncf.CompressWeightsMode.INT4_SYM
        self._with_nncf(path, lambda model: nncf.compress_weights(model, mode=mode, group_size=GROUP))

    def _with_nncf(self, path: str, quantize: Callable[[Any], Any]) -> None:
        import openvino

        openvino.save_model(quantize(openvino.Core().read_model(self.floats())), path, compress_to_fp16=False)

    def _feeds(self) -> list[dict[str, Any]]:
        batches = calibration_of(self.subject)
        return [{name: x.numpy() for name, x in zip(self._inputs, batch, strict=True)} for batch in batches]
