"""Each block of docs/recipes.md, as it stands there, with SOL under its defaults and with the plain library.

A small seeded model in a folder of the published one's name stands in for it, except with --full.
"""

import json
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import sol
from harness import ROOT, assert_matches, counting, full, requests, warnings_in
from manual import BLOCKS, example

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("defaults", "gradients")]

PLAIN = types.SimpleNamespace(optimize=lambda model: model)
SOURCES = ["seeded", full("published")]
used = set()


def recipe(piece):
    used.add(example("recipes", piece))
    return pytest.mark.parametrize("code", [example("recipes", piece)], ids=["recipe"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def check(code, capsys):
    def both(view=lambda result: result, given=dict, plain=PLAIN, warnings=0, share=1e-3):
        """`given` makes the names that the recipe uses, and `view` makes tensors of its result."""
        results = []
        for module in (plain, sol):
            torch.manual_seed(0)
            scope = {"sol": module, "torch": torch} | given()
            with counting() as added:
                exec(code, scope)
            results.append(view(scope["result"]))
        assert_matches(results[1], results[0], share)
        assert (
            added["compiled_calls"] > 0 == added["fallback_ops"] and added["eager_calls"] <= 1 and requests(added) <= 6
        )
        assert len(warnings_in(capsys)) == warnings

    return both


def small_bert(name=None):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "day", "film", "one", "and"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(words), **sizes))
    if name is not None:
        model.save_pretrained(name)
        transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(name)
    return model.eval()


@recipe("import pipeline")
@pytest.mark.parametrize("source", SOURCES)
def test_a_transformers_pipeline(check, source):
    if source == "seeded":
        small_bert("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    check(lambda result: torch.tensor([each["score"] for each in result]))


@pytest.mark.full
@recipe("Whisper")
def test_whisper(check):
    check(given=lambda: {"input_features": torch.randn(1, 80, 3000)})


@recipe("SentenceTransformer")
@pytest.mark.parametrize("source", SOURCES)
def test_sentence_transformers(check, source):
    if source == "seeded":
        small_bert("sentence-transformers/all-MiniLM-L6-v2")
    check(torch.from_numpy)


@recipe("LoraConfig")
def test_peft(check):
    batch = {"input_ids": torch.randint(11, (2, 5)), "labels": torch.tensor([0, 1])}
    check(torch.Tensor.detach, lambda: {"base_model": small_bert(), "batch": batch})


@pytest.mark.full
@recipe("DiffusionPipeline")
def test_diffusers(check, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from everyday.inference import small_stable_diffusion

    small_stable_diffusion().save_pretrained("saved")
    check(lambda picture: torch.tensor(np.array(picture)).float(), lambda: {"folder": "saved"}, share=1.5 / 255)


def seeded_yolo():
    from ultralytics import YOLO

    YOLO("yolo11n.yaml").save("yolo11n.pt")
    return YOLO


@pytest.mark.full
@recipe("detector.predict")
def test_ultralytics_predict(code):
    from ultralytics.utils import ASSETS

    plain = seeded_yolo()("yolo11n.pt")
    exec(code, scope := {"sol": sol, "torch": torch, "_": shutil.copy(ASSETS / "bus.jpg", ".")})
    with counting() as added:
        for size in (640, 640, 320, 416, 256, 640, 352):
            ours, theirs = (
                each.predict("bus.jpg", imgsz=size, conf=0, max_det=5)[0] for each in (scope["detector"], plain)
            )
            assert_matches(ours.boxes.conf, theirs.boxes.conf)
    assert (added["compiled_calls"], added["eager_calls"]) == (7, 0) and requests(added) <= 4


@pytest.mark.full
@recipe(".train(data")
def test_ultralytics_train(code, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from everyday.training import write_boxes

    write_boxes(tmp_path, 64)
    with counting() as added:
        exec(code, {"sol": sol, "YOLO": seeded_yolo()})
    assert added["compiled_calls"] >= 2 and requests(added) == 1
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "[SOL] warning" in line]
    assert "the large modules inside it compiled" in warning
    (checkpoint,) = tmp_path.glob("**/last.pt")
    assert b"sol." not in checkpoint.read_bytes()[:200_000]


@recipe("import timm")
def test_timm(check):
    check(torch.Tensor.detach, lambda: {"images": torch.randn(4, 3, 64, 64), "labels": torch.randint(10, (4,))})


@recipe("import GCN")
def test_pytorch_geometric(check, monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # Its import needs one.
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs = [Data(torch.randn(nodes, 8), torch.randint(nodes, (2, 3 * nodes))) for nodes in range(5, 25)]
    check(lambda results: [result.detach() for result in results], lambda: {"loader": DataLoader(graphs, 3)})


@recipe("model.pt2")
def test_torch_export(check):
    x = torch.randn(3, 4)
    torch.export.save(
        torch.export.export(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), (x,)), "model.pt2"
    )
    plain = types.SimpleNamespace(optimize=lambda path: torch.export.load(path).module())
    check(torch.Tensor.detach, lambda: {"x": x}, plain)


@recipe("import keras")
def test_keras_on_the_torch_back_end(code, monkeypatch):
    before = "import json, numpy as np, sol\nfeatures, targets = np.random.rand(64, 8), np.random.rand(64, 1)\n"
    after = """
counters = sol.stats()
original = model._sol_dispatcher.model
np.testing.assert_allclose(result, original.predict(features), atol=1e-5)
assert sol.stats() == counters
np.testing.assert_allclose(result, model(features).detach(), atol=1e-5)
print(json.dumps(sol.stats()))
"""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    done = subprocess.run([sys.executable, "-c", before + code + after], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "[SOL] warning" not in done.stderr, done.stderr
    counters = json.loads(done.stdout.splitlines()[-1])
    assert (counters["compiled_calls"], counters["eager_calls"]) == (7, 0)


def test_every_recipe_is_run():
    assert used == {code for page, _, code in BLOCKS if page == "recipes"}
