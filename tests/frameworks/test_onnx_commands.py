"""What `solctl run` reads and writes, with files that NumPy has written."""

import io
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from harness import assert_close
from onnx_models import in_onnx_runtime, model_of, node

RANDOM = np.random.default_rng(0)
X, INDEX = RANDOM.normal(size=(30000, 3)), np.array([2, 0, -1])
MODEL = model_of([node("Gather", "x index", "y", axis=1)], {"x": ["n", 3], "index": ("int32", ["k"])}, {"y": None})


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    return "run", "--no-autotuning", "--output", "out", "m.onnx"


def test_arrays_are_cast_and_come_from_archives(site, command, monkeypatch):
    np.save("x.npy", X)
    np.save("index.npy", INDEX.astype(float))
    np.savez("stored.npz", index=INDEX, x=X)
    np.savez_compressed("compressed.npz", index=INDEX.astype(">i2"), x=np.asfortranarray(X))
    np.savez("numbered.npz", X, INDEX)
    np.savez("single.npz", other=INDEX)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)  # As for an archive past 4 GB.
    np.savez_compressed("large.npz", x=X, index=INDEX)
    expected = in_onnx_runtime(MODEL)(X.astype("f"), INDEX.astype("i"))
    archives = ["stored.npz", "compressed.npz", "numbered.npz", "large.npz"]
    for files in ["x.npy index.npy", "index=single.npz x=stored.npz", *archives]:
        [output] = site.report(*command, *files.split())["outputs"]
        assert_close(np.load(output["file"]), expected, 0)


def test_inputs_that_do_not_fit_are_refused(site, command):
    def complaint(*words, **arrays):
        np.savez("in.npz", **arrays)
        done = site.solctl(*command, *(words or ["in.npz"]))
        assert done.returncode == 1
        return done.stderr

    for index in ([2**31], [0.5], [np.nan], np.uint64([2**64 - 1])):
        assert 'the input "index" takes int32, which cannot hold these values' in complaint(x=X, index=index)
    assert 'no input is left for its array "xs"' in complaint(xs=X, index=INDEX)
    assert 'the input "index" is missing' in complaint(x=X)
    assert 'the input "x" is given twice' in complaint("in.npz", "in.npz", x=X)
    assert 'none is named "x"' in complaint("x=in.npz", a=X, b=X)
    assert '"x.npy": arrays of "|O" are not supported' in complaint(x=np.array([None]))
    assert "it has no arrays" in complaint()


def archive_of(content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", content)
    return buffer.getvalue()


def test_a_damaged_or_oversized_archive_is_refused(site, command, tmp_path):
    def header(*shape):
        form = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), form)
        return buffer.getvalue()

    def patched(data, offset, new):
        return data[:offset] + new + data[offset + len(new) :]

    content = header(*X.shape) + X.tobytes()
    stored, deflated = archive_of(content), archive_of(content, zipfile.ZIP_DEFLATED)
    entry = stored.rindex(b"PK\1\2")
    for data, cause in [
        (stored[:-30], "truncated"),
        (patched(stored, 999, b"spoilt"), "CRC error"),
        (patched(deflated, 35, b"\xff" * 8), "cannot be unpacked"),
        (patched(stored, entry + 42, struct.pack("<I", 2**30)), "cannot be unpacked"),
        (patched(stored, entry + 24, struct.pack("<I", 2**32 - 2)), "do not fit its header"),
        (patched(stored, entry + 8, b"\1"), "No password"),
        (archive_of(header(10**9)), r"do not fit its header, which says float64[1000000000]"),
        (archive_of(header(10**6, 10**6)), "past the limit"),
    ]:
        (tmp_path / "bad.npz").write_bytes(data)
        done = site.solctl(*command, "bad.npz")
        assert done.returncode == 1 and "bad.npz: " in done.stderr and cause in done.stderr, cause


def test_small_types_are_read_and_written_as_numbers(site, command):
    """Each type passes through the model unchanged, so the result is ml_dtypes's rounding of the input."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[::4].astype("f")
    floats = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
    arrays = dict.fromkeys(floats, halves) | {
        "FLOAT4E2M1": halves[~np.isnan(halves)],
        "FLOAT8E8M0": halves,
        "INT4": np.arange(-8, 8, dtype=np.int8),
        "UINT4": np.arange(16, dtype=np.uint8),
        "INT2": np.arange(-2, 2, dtype=np.int8),
    }
    model = model_of([node("Identity", name, f"{name}_out") for name in arrays], {}, {}, opset=25)
    for name in arrays:
        model.graph.input.append(helper.make_tensor_value_info(name, getattr(TensorProto, name), ["n" + name]))
        model.graph.output.append(helper.make_tensor_value_info(f"{name}_out", getattr(TensorProto, name), None))
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **arrays)
    for (name, x), output in zip(arrays.items(), site.report(*command, "in.npz")["outputs"], strict=True):
        with np.errstate(all="ignore"):
            expected = x.astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))).astype(x.dtype)
        np.testing.assert_array_equal(np.load(output["file"]), expected, name, strict=True)
    np.savez("in.npz", **arrays | {"INT4": [8]})
    assert "takes int4, which cannot hold" in site.solctl(*command, "in.npz").stderr
