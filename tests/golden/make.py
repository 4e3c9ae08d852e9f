"""usage: make.py FOLDER. Writes this release's samples of every format. Those of earlier releases never change."""

import json
import os
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
from pathlib import Path

import sol

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from bare_client import trace
from golden import WEIGHTS, X, network, shape_of
from protocol import Peer, as_json, framed

RECORD = {"problem": "p", "model": "m", "schedules": 1, "target": "x86:sse4", "threads": 1, "winner": "rows=2"}
OPTIONS = {"device": "cpu", "threads": 1}
QUESTIONS = [
    {"compile": {"framework": "pytorch", "model": list(trace([8, 4], 2).encode()), "options": OPTIONS}},
    *({"report": topic} for topic in ("status", "plugins", "devices", "cacheList", "cacheStats", "activity", "keys")),
    {"verify": None},
    {"exportAfter": ""},
    {"exportTuning": None},
    {"prune": {"unusedSeconds": 1e6, "keepBytes": 2**40}},
    {"explain": "none"},
    {"clearCache": "job"},
]


def solctl(*words):
    return json.loads(subprocess.check_output(["solctl", *words, "--json"]))


def take(peer):
    """A frame, and the file that came with it."""
    header, files, *_ = socket.recv_fds(peer, 4, 1, socket.MSG_WAITALL)
    return header + peer.recv(struct.unpack("<I", header)[0], socket.MSG_WAITALL), files


def relay(listener, daemon, folder):
    """Passes one client's hello and compile on, and keeps what both sides say."""
    with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
        server.connect(daemon)
        for name in ("hello", "compile"):
            server.sendall(request := take(client)[0])
            (folder / f"{name}.request").write_bytes(request)
            answers, files = b"", []
            while not answers or (name == "compile" and not files):
                answer, files = take(server)
                socket.send_fds(client, [answer], files)
                answers += answer
            (folder / f"{name}.answer").write_bytes(answers)
        (folder / "compile.plan").write_bytes(os.pread(files[0], 1 << 24, 0))


def record_conversation(folder, work):
    sol.device.set("x86:sse4")
    with socket.create_server(f"{work}/relay", family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=relay, args=(listener, solctl("status")["socket"], folder))
        thread.start()
        os.environ["SOL_SOCKET"] = f"{work}/relay"
        sol.optimize(network)(X, WEIGHTS)
        thread.join()
    del os.environ["SOL_SOCKET"]


def record_questions(folder):
    """Returns the shape of each answer. Its values are this machine's."""
    (folder / "questions.request").write_bytes(b"".join(map(framed, QUESTIONS)))
    with Peer(solctl("status")["socket"]) as peer:
        return [shape_of(peer.ask(question)) for question in QUESTIONS]


def pack_store(store, file):
    def anonymous(entry):
        if Path(entry.name).name.startswith(("LOG", "sold.log", "OPTIONS")):
            return None
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
        return entry

    with tarfile.open(file, "w:xz") as archive:
        archive.add(store, ".", filter=anonymous)


def main(folder, work):
    (wire := folder / "wire").mkdir(parents=True)
    os.environ |= {"SOL_CWD": work, "XDG_CONFIG_HOME": work, "OMP_NUM_THREADS": "1"}
    public = solctl("keys", "generate", f"{work}/key")["public"]
    Path(work, "sol").mkdir()
    Path(work, "sol/sold.toml").write_text('remote.signing_key = "../key"')
    sol.config["strict"], sol.config["autotuning"] = True, False
    Path(work, "records").write_text(json.dumps({"format": "SOL tuning records", "version": 1, "records": [RECORD]}))
    solctl("tuning", "import", f"{work}/records")
    solctl("tuning", "export", folder / "tuning.json")
    subprocess.run(["solctl", "stop"], check=True)  # So that the store has both a table and a log.
    record_conversation(wire, work)
    solctl("cache", "export", folder / "export")
    (plan,) = solctl("cache", "list")
    facts = {"public": public, "plan": plan, "graph": solctl("cache", "show", plan["hash"])["graph"]}
    store = solctl("status")["store"]
    subprocess.run(["solctl", "stop"], check=True)
    pack_store(store, folder / "store.tar.xz")

    sol.deploy(lambda x: network(x, WEIGHTS), [X], name="net", path=folder / "deployed", vdims=[True])
    facts["answers"] = record_questions(wire)
    facts["messages"] = {file.name: as_json(file) for file in sorted(wire.iterdir()) if file.suffix != ".plan"}
    (folder / "facts.json").write_text(json.dumps(facts, separators=(",", ":")) + "\n")
    subprocess.run(["solctl", "stop"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), scratch)
