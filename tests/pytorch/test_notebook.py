"""In a real IPython kernel."""

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow

SETUP = """
import torch, sol, weakref
sol.config["strict"], sol.config["autotuning"] = True, False
torch.set_grad_enabled(False)
x = torch.randn(2, 8, 12, 12)
"""
CLASS = """
class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) {}
plain = Net(*(torch.nn.Conv2d(8 + i, 9 + i, 3, padding=1) for i in range({})))
model = sol.optimize(plain)
"""
AGREES = "torch.testing.assert_close(model(x), plain(x))"


@pytest.fixture
def cell(site):
    manager, client = start_new_kernel(env=site.env | {"IPYTHONDIR": str(site.folder.parent)}, startup_timeout=120)

    def run(code, interrupt_at=None, raises=None):
        """Returns what the cell shows."""
        shown = []

        def collect(message):
            nonlocal interrupt_at
            shown.append(message["content"].get("text", ""))
            if interrupt_at is not None and interrupt_at in shown[-1]:
                interrupt_at = None
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=collect, timeout=120, stop_on_error=False)["content"]
        assert reply.get("ename") == raises, reply.get("evalue")
        return "".join(shown)

    run(SETUP)
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_progress_an_interrupt_a_new_class_and_del(cell):
    cell(CLASS.format("+ 1", 24))
    assert "\r[SOL]   compiling [" in cell("model(x)", interrupt_at="compiling [", raises="KeyboardInterrupt")
    cell(AGREES)

    cell(CLASS.format("* 2", 1))
    assert "compiling Net" in cell(AGREES)
    cell("Net.forward = lambda self, x: -x")
    cell(AGREES)

    cell(CLASS.format("* 2", 1) + AGREES)
    cell("weight = weakref.ref(plain[0].weight)\ndel model, plain")
    cell("assert weight() is None")


def test_an_interrupt_during_the_recording(cell):
    cell("import logging, sys\nspins = [True]\nbefore = dict(vars(torch.Tensor))")
    cell("""
def plain(x):
    y = x.add_(1) * 2
    if spins:
        logging.warning("spinning")
    while spins:
        y = y + 0
    return y
model, start = sol.optimize(plain), x.clone()
""")
    cell("model(x)", interrupt_at="spinning", raises="KeyboardInterrupt")
    cell("assert dict(vars(torch.Tensor)) == before and sys.getprofile() is None and torch.equal(x, start)")
    cell("spins.clear()\ntorch.testing.assert_close(model(x), (start + 1) * 2)")
