import json
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import sol
from sol._core.roofline import ceilings


def solctl(*words):
    return subprocess.run(["solctl", *words], capture_output=True, text=True, check=False)


def named(name, *layers):
    return sol.optimize(type(name, (nn.Sequential,), {})(*layers))


def test_kernels_fusions_times_and_source():
    fast = named("Explained\x1b[2J", nn.Linear(13, 31), nn.Tanh(), nn.Softmax(1))
    assert "nothing has been compiled" in str(sol.explain(fast))
    fast(torch.randn(5, 13))
    explanation = sol.explain(fast)
    (network,) = explanation.networks
    assert [kernel.operators for kernel in network.kernels] == ["matmul add tanh", "softmax"]
    assert all(kernel.seconds > 0 and kernel.schedule == "heuristic" for kernel in network.kernels)
    assert all(kernel.symbol in explanation.source() for kernel in network.kernels)
    assert "matmul add tanh" in str(explanation)
    assert "\x1b" not in str(explanation)

    (plan,) = json.loads(solctl("explain", network.hash[:8], "--json").stdout)
    assert [kernel["symbol"] for kernel in plan["kernels"]] == [kernel.symbol for kernel in network.kernels]
    assert "matmul add tanh" in solctl("explain", network.hash).stdout
    assert "\x1b" not in solctl("explain", network.hash).stdout
    assert explanation.source().strip() in solctl("explain", network.hash, "--source").stdout


def test_a_miss_names_the_nearest_entry_and_what_differs(capsys):
    def network(*layers, dtype=torch.float32, shape=(2, 13)):
        fast = named("Missed", *layers).to(dtype)
        fast(torch.randn(shape, dtype=dtype))
        return sol.explain(fast).networks[0]

    first = network(nn.Linear(13, 41), nn.Tanh())
    nearest = f"it differs from the nearest entry, Missed ({first.hash[:8]}): "
    half = network(nn.Linear(13, 41), nn.Tanh(), dtype=torch.bfloat16).miss
    assert half.startswith(nearest + "input 0: float32 → bfloat16; parameter 0: float32 → bfloat16")
    assert f"cache miss: {half}" in capsys.readouterr().err
    assert network(nn.Linear(13, 41), nn.ReLU()).miss == nearest + "relu nodes: 0 → 1; tanh nodes: 1 → 0"
    assert "parameter 0: [41, 13] → [43, 13]" in network(nn.Linear(13, 43), nn.Tanh()).miss
    again = network(nn.Linear(13, 41), nn.Tanh())
    assert (first.hit, again.hit, again.miss) == (False, True, first.miss)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert network(nn.Linear(13, 41), nn.Tanh()).miss == nearest + f"threads: {threads} → {threads + 1}"
    finally:
        torch.set_num_threads(threads)


def test_fallbacks_and_refusals_with_their_reasons(lenient):
    fast, x = named("Partly", nn.AlphaDropout(), nn.Linear(3, 3), nn.AlphaDropout()), torch.randn(2, 3)
    fast(x)
    with torch.device("cpu"):
        fast(x)
    explanation = sol.explain(fast)
    assert [(f.operator, f.count) for f in explanation.fallbacks] == [("aten::alpha_dropout", 2)]
    assert "random numbers" in str(explanation)
    assert "another mode is active" in str(explanation)


def test_an_unknown_hash():
    done = solctl("explain", "zz")
    assert (done.returncode, done.stdout) == (1, "")
    assert "solctl cache list" in done.stderr


def test_rooflines_follow_the_arithmetic():
    fast = named("Roof", nn.Linear(256, 256), nn.Linear(256, 1024))
    fast(torch.randn(512, 256))
    (network,) = sol.explain(fast).networks
    small, large = network.launches
    assert large.roofline_seconds == pytest.approx(4 * small.roofline_seconds)
    assert small.roofline_seconds == 2 * 512 * 256 * 256 / ceilings(torch.get_num_threads()).operations
    assert (small.sources, large.sources) == ([], [0])
    assert network.seconds == pytest.approx(small.seconds + large.seconds)
    assert "roofline" in str(sol.explain(fast))


def test_a_trace_and_a_page_with_names_as_text(tmp_path):
    name = '<script>"</title>&'
    fast = named(name, nn.Linear(13, 31), nn.Tanh(), nn.Softmax(1))
    fast(torch.randn(5, 13))
    explanation = sol.explain(fast)
    explanation.write_trace(tmp_path / "trace.json")
    title, first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert title["args"]["name"].startswith(name)
    assert [(event["ph"], event["name"]) for event in (first, second)] == [("X", "matmul add tanh"), ("X", "softmax")]
    assert second["ts"] == first["ts"] + first["dur"] > 0

    explanation.write_html(tmp_path / "page.html")
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), texts.append
    page.feed((tmp_path / "page.html").read_text())
    assert name in texts
    assert [tag for tag, _ in tags if tag in ("script", "link", "g", "path")] == ["path", "g", "g", "path"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


def test_it_says_why_each_group_ends():
    fast = named("Ends", nn.Linear(13, 31), nn.Tanh(), nn.Linear(31, 5))
    fast(torch.randn(5, 13))
    explanation = sol.explain(fast)
    first, second = (kernel.ends for kernel in explanation.networks[0].kernels)
    assert "several times" in first and "returned" in second
    assert first in str(explanation)


def test_a_norm_with_its_residual_is_one_pass():
    norm = nn.LayerNorm(48)

    def block(x, y):
        total = x + y
        return total, norm(total), total * total.square().mean(-1, keepdim=True).rsqrt()

    fast = sol.optimize(block)
    fast(torch.randn(20, 48), torch.randn(20, 48))
    assert len(sol.explain(fast).networks[0].launches) == 1
