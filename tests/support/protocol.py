"""The daemon's protocol by hand, for clients that libsol would never be. The capnp program translates."""

import contextlib
import functools
import json
import os
import re
import shutil
import socket
import struct
import subprocess
from pathlib import Path

SCHEMA = Path(__file__).parents[2] / "sdk/schemas/protocol.capnp"
REVISION = int(re.search(r"^const revision .*= (\d+);", SCHEMA.read_text(), re.M)[1])
# With no revision, so a daemon answers its questions and makes it no plan.
HELLO = struct.pack("<9I", 32, 0, 3, 0, 0x10001, 1, 0, 0, 0)


def convert(direction, kind, given, schema=SCHEMA):
    includes = Path(shutil.which("capnp")).parents[1] / "include"
    command = ["capnp", "convert", f"-I{includes}", direction, schema, kind]
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


def framed(message, kind="ClientMessage"):
    body = convert("json:binary", kind, json.dumps(message).encode())
    return struct.pack("<I", len(body)) + body


@functools.cache
def current_hello():
    return framed({"hello": 1, "revision": REVISION})


def frames_in(data):
    while data:
        end = 4 + struct.unpack_from("<I", data)[0]
        yield data[:end]
        data = data[end:]


def as_json(file):
    """The messages in a file of frames, whose ending says who has sent them."""
    kind = "ClientMessage" if file.suffix == ".request" else "DaemonMessage"
    return [json.loads(convert("binary:json", kind, frame[4:])) for frame in frames_in(file.read_bytes())]


def compile_request(model, framework="pytorch"):
    options = {"device": "cpu", "threads": 2}
    return framed({"compile": {"framework": framework, "model": list(model.encode()), "options": options}})


class Peer(contextlib.AbstractContextManager):
    def __init__(self, path, uid=None, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        ours = os.geteuid()
        os.seteuid(ours if uid is None else uid)
        try:
            self.socket.connect(str(path))
        finally:
            os.seteuid(ours)
        self.socket.settimeout(60)
        self._stream = self.socket.makefile("rb")
        if greet:
            self.socket.sendall(current_hello())
            assert self.read()

    def __exit__(self, *_):
        self._stream.close()
        self.socket.close()

    def read(self):
        """One message's bytes, or None at the end."""
        with contextlib.suppress(ConnectionResetError):
            if header := self._stream.read(4):
                return self._stream.read(struct.unpack("<I", header)[0])
        return None

    def receive(self):
        """The next message that is not mere news. A heartbeat can come before any answer, however short the wait."""
        while True:
            message = json.loads(convert("binary:json", "DaemonMessage", self.read()))
            if not message.keys() & {"alive", "compiling", "progress", "trial"}:
                return message

    def ask(self, message):
        self.socket.sendall(message if isinstance(message, bytes) else framed(message))
        return self.receive()
