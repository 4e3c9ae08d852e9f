import json
import os

import pytest

from harness import finish

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, sys
cores, threads = json.loads(sys.argv[1])
os.sched_setaffinity(0, cores)
import torch, sol
torch.set_num_threads(threads)
sol.config["strict"], sol.config["autotuning"], sol.config["verify"] = True, False, False
model, x = torch.nn.Linear(512, 512), torch.randn(512, 512)

def ticks():
    tasks = os.listdir("/proc/self/task")
    fields = {task: open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split() for task in tasks}
    return {task: int(row[11]) + int(row[12]) for task, row in fields.items()}

with torch.no_grad():
    fast = sol.optimize(model)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-4)
    before = ticks()
    while sum(ticks().values()) < sum(before.values()) + 60:
        for _ in range(10):
            fast(x)
print(json.dumps({"working": sum(count - before.get(task, 0) > 5 for task, count in ticks().items())}))
"""
CORES = sorted(os.sched_getaffinity(0))


@pytest.mark.skipif(len(CORES) < 2, reason="it takes two cores to see one go unused")
@pytest.mark.parametrize(("cores", "threads", "working"), [(2, 2, 2), (2, 1, 1), (1, 4, 1)])
@pytest.mark.parametrize("bound", ["false", "true"])
def test_threads_follow_the_framework_and_the_affinity_mask(site, cores, threads, working, bound):
    script = site.python("-c", SCRIPT, json.dumps([CORES[:cores], threads]), OMP_PROC_BIND=bound)
    assert finish(script)["working"] == working
