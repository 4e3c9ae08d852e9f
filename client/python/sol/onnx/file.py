"""Where an ONNX model's bytes are: in a file, or in memory."""

import mmap
import os
from typing import Any, NamedTuple

from sol import _native


class ModelFile(NamedTuple):
    source: str | bytes  # Its absolute path, or its bytes.
    folder: str = ""  # Where its external data is, if `source` is bytes.

    @classmethod
    def of(cls, model: Any) -> "ModelFile":
        """From a path, bytes or a ModelProto."""
        if isinstance(model, (str, os.PathLike)):
            return cls(os.path.abspath(model))
        if isinstance(model, bytes):
            return cls(model)
        from google.protobuf.message import EncodeError

        try:
            return cls(model.SerializeToString())
        except (ValueError, EncodeError) as error:
            raise _native.Error(
                f"a model past 2 GB has to be saved with external data, and given by its path: {error}"
            ) from None

    @property
    def name(self) -> str:
        return os.path.basename(self.source) if isinstance(self.source, str) else "ONNX model"

    def program(self, falls_back: bool) -> _native.Program:
        """Unless it `falls_back`, a model with operators that SOL lacks is refused."""
        if isinstance(self.source, str):
            return _native.Program.open("onnx", self.source, falls_back)
        path = os.path.join(self.folder, "model") if self.folder else None
        return _native.Program.read("onnx", self.source, path, falls_back)

    def stamp(self) -> tuple[int, ...]:
        """It changes when the file does."""
        try:
            about = os.stat(self.source) if isinstance(self.source, str) else None
        except OSError:
            return ()
        return () if about is None else (about.st_ino, about.st_size, about.st_mtime_ns)

    def view(self) -> memoryview:
        """The bytes, without a copy. A file stays mapped for as long as any part of the view lives."""
        if isinstance(self.source, bytes):
            return memoryview(self.source)
        with open(self.source, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def contents(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else bytes(self.view())

    def with_contents(self, contents: bytes) -> "ModelFile":
        """An edited model, with the same external data."""
        return ModelFile(contents, os.path.dirname(self.source) if isinstance(self.source, str) else self.folder)
