"""Models that PyTorch has on a GPU. The tensors are real CUDA tensors, on the test driver's cards."""

import textwrap

import pytest

from fake_gpus import FakeGpus
from harness import ROOT

pytestmark = [pytest.mark.debian, pytest.mark.slow]

SETUP = """
    import copy, fake_cuda
    sol.device.set("nvidia", 1, options="emulated")
    gpu = torch.device("cuda:1")
    events = lambda name: (rack / "journal").read_text().splitlines().count(f"{os.getpid()} {name}")
    def cnn():
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
        return nn.Sequential(*layers)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
"""


@pytest.fixture
def run(site, tmp_path):
    rack = FakeGpus(tmp_path, "sm_80", "sm_80", "sm_80")
    path = f"{ROOT}/tests/support:{site.env['PYTHONPATH']}"
    env = {"LD_PRELOAD": str(rack.library), "LD_LIBRARY_PATH": str(rack.folder), "CUDA_VISIBLE_DEVICES": "0,2"}
    return lambda body: rack.run(site, textwrap.dedent(SETUP) + textwrap.dedent(body), PYTHONPATH=path, **env)


def test_inference_reads_tensors_in_place_in_the_current_stream(run):
    seen = run("""
        torch.cuda.set_device(gpu)
        model = cnn().eval().to(gpu)
        fast, xs = sol.optimize(model), [torch.randn(n, 3, 8, 8).to(gpu) for n in (4, 4, 4, 2)]
        fast(xs[0])
        with torch.cuda.stream(side := torch.cuda.Stream()):
            before = events("waits"), sol.stats()["bytes_uploaded"]
            results = [fast(x) for x in xs]
            out["waited"] = before != (events("waits"), sol.stats()["bytes_uploaded"])
            side.synchronize()
        assert {y.device for y in results} == {gpu}
        [close(y, model(x)) for x, y in zip(xs, results)]

        model[0].weight.data.mul_(2)
        close(fast(xs[0]), model(xs[0]))
        shifted = torch.randn(1 + 4 * 192).to(gpu)[1:].view(4, 3, 8, 8)
        close(fast(shifted), model(shifted))
        out["explained"] = str(sol.explain(fast))

        sol.config["freeze"] = True
        close(fast(xs[0]), model(xs[0]))
        model[0].weight.mul_(2)
        close(fast(xs[0]), model(xs[0]))
        sol.config["freeze"] = False

        sol.device.set("cpu")
        model.cpu()
        assert fast(xs[0].cpu()).is_cpu
    """)
    assert not seen["waited"]
    assert "conv" in seen["explained"]
    assert "roofline;" not in seen["explained"]
    assert {event for event in seen["events"] if event.startswith("opens")} == {"opens 2"}
    assert (seen["eager_calls"], seen["fallback_ops"], seen["networks_compiled"]) == (0, 0, 3)


def test_training_with_dropout_autocast_and_a_scaler(run):
    run("""
        torch.set_grad_enabled(True)
        ours = cnn().to(gpu)
        theirs, x = copy.deepcopy(ours), torch.randn(6, 3, 8, 8).to(gpu)
        for autocast, share in (False, 1e-4), (True, 2e-2):
            for model in sol.optimize(ours), theirs:
                scaler = torch.amp.GradScaler(init_scale=8.0, enabled=autocast)
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                optimizer.zero_grad()
                with torch.autocast("cuda", enabled=autocast):
                    y = model(x)
                assert y.dtype == (torch.float16 if autocast else torch.float32)
                scaler.scale(y.float().square().mean()).backward()
                scaler.step(optimizer)
            [close(a, b, share) for a, b in zip(ours.state_dict().values(), theirs.state_dict().values())]

        sol.config["verify"] = True
        ones = torch.ones(500).to(gpu).requires_grad_()
        drop = sol.optimize(nn.Dropout(0.5))
        first, second = drop(ones), drop(ones)
        second.sum().backward()
        close(ones.grad, second)
        assert not torch.equal(first, second)
    """)


def test_a_daemon_compiles_without_a_card_and_the_tests_of_training_steps_pass(site, tmp_path):
    """That daemon has no driver in its environment, as the packaged system daemon has none."""
    rack = FakeGpus(tmp_path, "sm_90")
    site.env["SOL_CUDA_LIBRARY"] = "/absent.so"
    assert not [device for device in site.report("devices") if device["name"] == "nvidia" and device["available"]]
    path = f"{ROOT}/tests/support:{site.env['PYTHONPATH']}"
    env = {"LD_PRELOAD": str(rack.library), "LD_LIBRARY_PATH": str(rack.folder), "PYTHONPATH": path}
    body = f"""
        import fake_cuda, pytest
        sol.device.set("nvidia", options="emulated")
        sol.config["autotuning"] = True
        layer, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda(), torch.randn(4, 8).cuda()
        close(sol.optimize(layer)(x), layer(x))
        out["compiled"] = sol.stats()["compiled_calls"]
        words = ["-q", "-p", "no:cacheprovider", "--device", "emulated", "-k", "strict or sizes"]
        assert pytest.main([*words, "{ROOT}/tests/devices/test_gpu_steps.py"]) == 0
    """
    seen = rack.run(site, body, **env)
    assert seen["compiled"] == 1
    assert "replays capture" in seen["events"]


def test_autocast_rounds_no_product_that_it_has_not_cast(run):
    run("""
        def angles(frequencies, positions):
            with torch.autocast("cuda", enabled=False):
                return frequencies @ positions
        given = torch.rand(64, 16).to(gpu), (torch.rand(16, 64) * 8000).to(gpu)
        with torch.autocast("cuda", torch.bfloat16):
            close(sol.optimize(angles)(*given), angles(*given), 1e-6)
    """)


def test_tensors_on_the_host_and_on_other_cards(run):
    seen = run("""
        def mixed(x):
            steps = torch.arange(3.0)
            return (x * steps.to(x.device) + torch.tensor(2.0)).cpu() + steps
        x = torch.randn(4, 3).to(gpu)
        fast = sol.optimize(mixed)
        assert fast(x).is_cpu
        close(fast(x), mixed(x))

        layer = nn.Linear(3, 2).to(gpu)
        fast = sol.optimize(layer)
        for _ in range(2):
            close(fast(x.cpu()), layer(x))
        out["compiled"] = sol.stats()["compiled_calls"]

        sol.config["strict"] = False
        close(sol.optimize(lambda x: x.cpu().to("cuda:0") + 1)(x), x + 1)
        fast._replicate_for_data_parallel()
    """)
    assert seen["compiled"] == 4
    assert seen["log"].count("Linear is on cuda:1, so its inputs on the CPU are copied") == 1
    assert "runs in PyTorch: its tensors are on several GPUs: cuda:1 and cuda:0" in seen["log"]
    assert "Linear runs in PyTorch: DataParallel makes new replicas" in seen["log"]


def test_a_plan_that_clearly_loses_gives_way_and_timing_it_leaves_no_trace(run):
    seen = run("""
        sol.config["strict"], sol.config["verify"], sol.config["libraries"] = False, True, "never"
        import itertools, types
        from sol.pytorch.verify import benchmark
        clock = itertools.accumulate(itertools.cycle([0, 0.03, 0, 0.01]))  # SOL takes three times as long.
        benchmark.time = types.SimpleNamespace(perf_counter=lambda: next(clock))
        layer, x = nn.Linear(8, 8).to(gpu), torch.randn(8, 8).to(gpu)
        fast = sol.optimize(layer)
        for _ in range(32):
            close(fast(x), layer(x))
        out["lost"] = sol.stats()["eager_calls"]

        torch.set_grad_enabled(True)
        norm = sol.optimize(nn.BatchNorm1d(4).to(gpu))
        for _ in range(26):
            norm(torch.randn(5, 4).to(gpu))
        assert (int(norm.num_batches_tracked), norm.weight.grad) == (26, None)
    """)
    assert seen["log"].count("Linear runs in PyTorch: a call takes") == 1 and "kernels for it on cuda:" in seen["log"]
    assert (seen["lost"], seen["eager_calls"], seen["compiled_calls"]) == (2, 2, 56)


@pytest.mark.full
def test_a_transformer_generates_and_trains(run):
    seen = run("""
        import transformers
        sol.config["verify"] = True
        config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=2, eos_token_id=None)
        model, ids = transformers.GPT2LMHeadModel(config).eval().to(gpu), torch.arange(1, 11).view(2, 5).to(gpu)
        fast = sol.optimize(model)
        assert torch.equal(*(m.generate(ids, max_new_tokens=5, do_sample=False, pad_token_id=0) for m in (fast, model)))
        torch.set_grad_enabled(True)
        ours, theirs = (torch.autograd.grad(m(ids, labels=ids).loss, [*model.parameters()]) for m in (fast, model))
        [close(a, b, 1e-3) for a, b in zip(ours, theirs)]
    """)
    assert (seen["compiled_calls"], seen["eager_calls"]) == (6, 0)


@pytest.mark.full
def test_models_that_are_spread_compile_or_say_why_not(run):
    """The process group is PyTorch's own stand-in, which moves no data."""
    seen = run("""
        import accelerate
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        sol.config["strict"], sol.config["verify"], fake_cuda.delay = False, True, 0.005
        torch.set_grad_enabled(True)
        torch.cuda.set_device(gpu)
        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
        plain, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).to(gpu), torch.randn(5, 8).to(gpu)
        def parallel(model):
            def keep(state, bucket):
                (future := torch.futures.Future()).set_result(bucket.buffer())
                return future
            (model := nn.parallel.DistributedDataParallel(model)).register_comm_hook(None, keep)
            return model
        ways = {
            "ddp": parallel,
            "fsdp": FullyShardedDataParallel,
            "fully_shard": fully_shard,
            "device_map": lambda model: accelerate.dispatch_model(model, {"0": 1, "1": 0, "2": 0}),
        }
        for name, spread in ways.items():
            before, fast = sol.stats()["compiled_calls"], sol.optimize(spread(copy.deepcopy(plain)))
            for _ in range(5):
                close(y := fast(x), plain(x))
                y.sum().backward()
            out[name] = sol.stats()["compiled_calls"] - before
    """)
    assert (seen["ddp"], seen["fully_shard"], seen["device_map"]) == (5, 5, 0)
    assert "FullyShardedDataParallel goes through torch.compile" in seen["log"]
    assert "Sequential runs in PyTorch: its forward is TorchScript, or has been replaced" in seen["log"]


def test_a_constant_that_the_model_puts_on_the_card_compiles(run):
    seen = run("""
        sol.config["strict"] = True
        fast = sol.optimize(lambda x: x * torch.tensor([1.0, 2.0], device=x.device))
        out["result"] = fast(torch.full((2,), 3.0, device=gpu)).tolist()
    """)
    assert (seen["result"], seen["compiled_calls"]) == ([3, 6], 1)
