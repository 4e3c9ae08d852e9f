"""Whole training scripts: several ranks, a sweep, a long run, and the trainers of Lightning and transformers."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sol
from harness import ROOT, assert_same_training, counting, finish, requests
from training_job import batch_of, network

pytestmark = [pytest.mark.usefixtures("gradients"), pytest.mark.slow]
JOB = Path(__file__).with_name("training_job.py")


def torchrun(site, *words):
    """Returns the standard output and the log of each rank."""
    logs = site.folder.parent / "logs"
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4", "--redirects=3", f"--log-dir={logs}"]
    process = site.python("-m", "torch.distributed.run", *options, *words, GLOO_SOCKET_IFNAME="lo")
    errors = process.communicate(timeout=300)[1]
    streams = [[path.read_text() for path in sorted(logs.rglob(name))] for name in ("stdout.log", "stderr.log")]
    assert process.returncode == 0, errors + "".join(streams[1])
    return streams


def test_four_ranks_compile_each_network_once_and_end_with_pytorchs_weights(site, tmp_path):
    logs = torchrun(site, JOB, "ranks", tmp_path)[1]
    stats = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert [(rank["compiled_calls"], rank["eager_calls"]) for rank in stats] == [(22, 0)] * 4
    assert sum(rank["networks_compiled"] for rank in stats) == 2  # For training, and for evaluation.
    assert not any(re.search(r"compiling \d+/\d+", log) for log in logs[1:])
    assert re.search(r"peak memory: [\d.]+ MB for inference, [\d.]+ MB for training", "".join(logs))


@pytest.mark.parametrize(("rank", "shown"), [("0", True), ("1", False)])
def test_the_first_rank_on_a_machine_shows_the_progress(site, rank, shown):
    log = finish(site.python(JOB, "sweep", "0", "0", LOCAL_RANK=rank))["log"]
    assert bool(re.search(r"compiling \d+/\d+", log)) == shown


@pytest.mark.parametrize("rates", [(0, 0.3), pytest.param((0, 0.1, 0.2, 0.3, 0.5), marks=pytest.mark.full)], ids=len)
def test_a_sweep_compiles_once(site, rates):
    points = itertools.product(rates, (0, 0.1, 0.05, 0.2)[: len(rates)])
    stats = list(map(finish, [site.python(JOB, "sweep", *map(str, point), OMP_NUM_THREADS="1") for point in points]))
    assert sum(process["networks_compiled"] for process in stats) == 1
    assert {process["compiled_calls"] for process in stats} == {3}


def test_two_thousand_steps_compile_nothing_after_the_first_epoch_and_leak_nothing(site):
    first, second, *_, last = finish(site.python(JOB, "long_run"))["epochs"]
    assert (requests(last), last["compiled_calls"], last["eager_calls"]) == (requests(first), 20 * 103, 0)
    steps = 1800
    assert last["blocks"] - second["blocks"] < steps / 2
    assert last["bytes"] - second["bytes"] < steps * 1000  # A step saves forty times as much.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [False, True])
def test_lightning(whole, tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, images):
            return self.layers(images)

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch):
            self.log("check", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def script(optimize):
        model = optimize(Classifier(network(width=16))) if whole else Classifier(optimize(network(width=16)))
        loader = DataLoader(TensorDataset(*batch_of(20)), batch_size=8)
        options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(max_epochs=3, gradient_clip_val=1, **options)
        trainer.fit(model, loader, loader)
        yield torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"], trainer.callback_metrics

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["eager_calls"], requests(added)) == (2 + 3 * 6, 0, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trainer_with_lora_evaluates_saves_and_resumes(checkpointing, tmp_path):
    import peft
    import transformers

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (14, 12))]

    def train(optimize, folder, resume=None):
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, use_cache=False)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        model = optimize(peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapters))
        schedule = {"max_steps": 8, "save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "learning_rate": 1e-3}
        options = {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
        settings = transformers.TrainingArguments(
            tmp_path / folder, gradient_checkpointing=checkpointing, **schedule, **options
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:10])
        trainer.train(resume and str(tmp_path / resume))
        return model.state_dict(), [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]

    with counting() as added:
        whole = train(sol.optimize, "whole")
        resumed = train(sol.optimize, "resumed", "whole/checkpoint-4")
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (12 + 3 * 2, 0, 0)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole[1][1] < whole[1][0]

    sol.config["framework_rng"] = True
    torch.testing.assert_close(train(sol.optimize, "ours"), train(lambda model: model, "theirs"), rtol=1e-3, atol=1e-4)


@pytest.mark.full
def test_the_distributed_example(site):
    outputs = torchrun(site, ROOT / "examples/train_distributed.py")[0]
    assert float(re.findall(r"loss ([\d.]+)", outputs[0])[-1]) < 0.5
    assert sum(int(re.search(r"'networks_compiled': (\d+)", output)[1]) for output in outputs) == 1
