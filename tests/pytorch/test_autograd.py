"""A compiled call is a node like any other in autograd's graph."""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sol
from harness import Lambda, assert_same_training, counting, gradients_of, requests, warnings_in

pytestmark = [pytest.mark.usefixtures("gradients"), pytest.mark.drop_in]


def mlp(width=6):
    return nn.Sequential(nn.Linear(width, 10), nn.Tanh(), nn.Linear(10, width))


def deep():
    """Large enough for several backward stages."""
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(600, 600), nn.GELU())))


def test_an_optimizer_a_scheduler_clipping_and_accumulation():
    def script(optimize):
        model = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(36, 3)
        )
        fast, optimizer = optimize(model), torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for batch in (4, 4, 7, 2):
            for _ in range(2):
                F.cross_entropy(fast(torch.randn(batch, 2, 5, 5)), torch.randint(3, (batch,))).backward()
            yield nn.utils.clip_grad_norm_(model.parameters(), 0.1), model.state_dict()
            optimizer.step(), schedule.step(), optimizer.zero_grad()

    with counting() as added:
        assert_same_training(script)
    assert requests(added) == 1


@pytest.mark.parametrize("through_a_closure", [False, True])
def test_weights_that_are_frozen_and_thawed(through_a_closure):
    def script(optimize):
        model = mlp()
        fast = optimize((lambda x: model(x)) if through_a_closure else model)
        for first, second in [(False, False), (False, False), (True, False), (False, True), (True, True)]:
            model[0].requires_grad_(first), model[2].requires_grad_(second), model.zero_grad()
            y = fast(torch.randn(3, 6))
            if y.requires_grad:
                y.sum().backward()
            yield y.requires_grad, gradients_of(model)

    assert_same_training(script)


def test_gradients_have_their_parameters_layout_and_are_not_shared():
    layer = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    model = Lambda(
        lambda m, x: m.layer(x) + (m.a + m.b), layer=layer, a=nn.Parameter(torch.ones(2)), b=nn.Parameter(torch.ones(2))
    )
    found = torch.autograd.grad(sol.optimize(model)(torch.randn(2, 4, 4, 4)).sum(), list(model.parameters()))
    assert [gradient.stride() for gradient in found] == [parameter.stride() for parameter in model.parameters()]
    assert len({gradient.data_ptr() for gradient in found}) == 4


def test_gradients_arrive_in_stages():
    model, order = deep(), []
    for number, parameter in enumerate(model.parameters()):
        parameter.register_post_accumulate_grad_hook(lambda _, number=number: order.append(number // 2))
    node = (y := sol.optimize(model)(torch.randn(2, 600))).grad_fn
    while node is not None:
        node.register_prehook(lambda _: order.append("stage"))
        node = node.next_functions[0][0] if "SolStage" in str(node.next_functions[0][0]) else None
    y.sum().backward()
    stages = [
        sorted(layers) for is_mark, layers in itertools.groupby(order, lambda seen: seen == "stage") if not is_mark
    ]
    assert stages == [[3], [2, 3], [1, 2], [0, 0, 1]]  # A weight's gradient waits until the weight has been read.


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_steps_inside_the_backward_pass(fused):
    def script(optimize):
        model = nn.Sequential(deep(), nn.LayerNorm(600), deep())
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], 0.1, fused=fused)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
        fast = optimize(model)
        for _ in range(2):
            fast(torch.randn(4, 600)).square().sum().backward()
            yield model.state_dict()

    assert_same_training(script)


def test_a_lazily_negated_gradient():
    x = torch.randn(3, requires_grad=True)
    sol.optimize(lambda x: x * 2)(x).backward(torch._neg_view(torch.ones(3)))
    assert x.grad.tolist() == [-2] * 3


def test_an_argument_may_change_after_autocast_has_copied_it(torch_device):
    def script(optimize):
        model, hidden = nn.Linear(6, 6), torch.randn(3, 6, requires_grad=True) * 2
        with torch.autocast(torch_device, torch.bfloat16):
            hidden += optimize(model)(hidden)
        hidden.square().sum().backward()
        yield gradients_of(model)

    assert_same_training(script, share=3e-2)


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_a_gradient_penalty_after_another_call_and_a_change_of_what_is_frozen(lenient, frozen_at_first):
    def script(optimize):
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 6)), nn.Tanh(), mlp())
        fast, x = optimize(model), torch.randn(3, 6, requires_grad=True)
        model[2].requires_grad_(not frozen_at_first)
        y, _ = fast(x), fast(x * 2)
        model[2].requires_grad_(frozen_at_first)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        model.requires_grad_()
        slope.square().sum().backward()
        yield gradients_of(model)

    assert_same_training(script)


def test_parts_of_the_gradient_and_a_retained_graph():
    def script(optimize):
        model, x = deep(), torch.randn(3, 600, requires_grad=True)
        y = optimize(model)(x)
        for inputs in ([model[6].weight], [x], [model[2].bias, model[6].bias]):
            yield torch.autograd.grad(y, inputs, torch.randn(600, 3).t(), retain_graph=True)
        y.sum().backward()
        yield gradients_of(model)
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()

    assert_same_training(script)


def test_an_unused_result_with_an_infinite_slope_leaves_no_trace():
    def script(optimize):
        def forward(m, x):
            hidden = m.trunk(x)
            return m.head(hidden), (hidden * 0).sqrt() * m.other(hidden)

        model = Lambda(forward, trunk=mlp(), head=mlp(), other=mlp())
        optimize(model)(torch.randn(3, 6))[0].sum().backward()
        yield gradients_of(model)

    assert_same_training(script)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_result_that_the_model_goes_on_to_use_gets_its_whole_gradient(used, create_graph):
    def forward(m, x):
        skip = m.a(x)
        hidden = m.b(skip).relu_()
        return hidden, hidden.clone(), m.c(hidden) * skip

    def script(optimize):
        model, seen = Lambda(forward, a=mlp(), b=mlp(), c=mlp()), []
        results = optimize(model)(torch.randn(3, 6))
        results[0].register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
        results[1].register_hook(lambda gradient: gradient if gradient is None else -gradient)
        loss = sum(results[position].square().sum() for position in used)
        found = torch.autograd.grad(loss, list(model.parameters()), create_graph=create_graph, allow_unused=True)
        yield found, seen
        if create_graph:
            sum(gradient.square().sum() for gradient in found if gradient is not None).backward()
            yield gradients_of(model)

    sol.config["strict"] = not create_graph
    assert_same_training(script)


def without_gradients_in_part(m, x):
    with torch.no_grad():
        target = m.b(x)
    y = m.a(x)
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    y.detach()[0].zero_()
    return (y - target).square() + y.sign() + y.data


def writes_through_views(m, x):
    y = x.new_zeros(len(x), 12)
    y[:, ::2] = m.a(x)
    y[1:, 1::2] += m.b(x)[1:]
    y.t()[0].mul_(2)
    return y[:, 2:], y.sum()


def turns_gradients_on(m, x):
    with torch.enable_grad():
        return m.a(x) * m.b(x).floor()


@pytest.mark.parametrize("forward", [without_gradients_in_part, writes_through_views, turns_gradients_on])
def test_what_autograd_follows_inside_the_model(forward):
    def script(optimize):
        model = Lambda(forward, a=mlp(), b=mlp())
        fast = optimize(model)
        for batch in (3, 5):
            with torch.set_grad_enabled(forward is not turns_gradients_on):
                y = fast(torch.randn(batch, 6))
            sum(part.square().sum() for part in (y if isinstance(y, tuple) else [y])).backward()
            yield y, gradients_of(model)

    assert_same_training(script)


def test_a_write_to_an_argument_that_has_a_history():
    def script(optimize):
        first, model = mlp(), nn.Sequential(nn.ReLU(inplace=True), mlp())
        fast = optimize(model)
        for _ in range(2):
            x = first(torch.randn(3, 6))
            (fast(x) * x).sum().backward()
            yield x, gradients_of(first), gradients_of(model)

    assert_same_training(script)


def test_a_write_to_a_leaf_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="leaf Variable"):
        sol.optimize(torch.relu_)(torch.ones(3, requires_grad=True))


def test_tensors_that_pytorch_does_not_save_may_change_before_the_backward_pass():
    def forward(m, x):
        scores = m.a(x + 1) @ m.queue.clone()
        m.queue.add_(1)
        return (scores * m.shift.exp()).sin(), (scores * 2).exp() * 3

    def script(optimize):
        model = Lambda(forward, a=mlp(), queue=torch.randn(6, 4) / 9, shift=torch.randn(3, 4))
        fast = optimize(model)
        for _ in range(2):
            first, second = fast(x := torch.randn(3, 6))
            x.zero_(), model.shift.mul_(0.5), first.mul_(2), second.clamp_(max=9)
            (first + second).sum().backward()
            yield gradients_of(model)

    assert_same_training(script)


def test_a_weight_whose_memory_is_replaced_between_the_passes():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    fast = sol.optimize(layer)
    loss, layer.weight.data = fast(x).sum(), layer.weight.data.t().contiguous().t()
    loss.backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(3, 4))
    loss, layer.weight.data = fast(x).sum(), torch.ones(2, 2)
    with pytest.raises(sol.Error, match=r"\[4, 4\] has become \[2, 2\]"):
        loss.backward()


def test_bfloat16_autocast(torch_device):
    def script(optimize):
        model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2))
        fast = optimize(model)
        for _ in range(2):
            with torch.autocast(torch_device, torch.bfloat16):
                y = fast(torch.randn(4, 3, 8))
            y.float().square().sum().backward()
            yield y, gradients_of(model)

    assert_same_training(script, share=3e-2)


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16_layers_of_odd_sizes(torch_device, autocast):
    """A weight's gradient sums over the tokens, and the input's over the features. Neither comes in whole pairs."""

    def script(optimize):
        dtype = torch.float32 if autocast else torch.bfloat16
        model = nn.Sequential(nn.Linear(33, 64), nn.ReLU(), nn.Linear(64, 259)).to(dtype)
        fast = optimize(model)
        for tokens in (7, 12, 1, 65):
            x = torch.randn(tokens, 33, dtype=dtype, requires_grad=True)
            with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
                y = fast(x)
            y.float().square().sum().backward()
            yield y, x.grad, gradients_of(model)

    assert_same_training(script, share=2e-2)


@pytest.mark.parametrize("classes", [2, 40])
def test_cross_entropy_of_bfloat16_logits_reads_each_label(torch_device, classes):
    def script(optimize):
        loss_of = optimize(nn.CrossEntropyLoss())
        for rows in (3, 20):
            logits = torch.randn(rows, classes, dtype=torch.bfloat16, requires_grad=True)
            with torch.autocast(torch_device, torch.bfloat16):
                loss = loss_of(logits, torch.arange(rows) % 2)
            loss.backward()
            yield loss, logits.grad

    assert_same_training(script, share=1e-2)


def test_a_narrow_layer_over_many_tokens(torch_device):
    """On a CPU, the weight's gradient is summed in parts."""

    def script(optimize):
        model = nn.Linear(24, 40)
        fast = optimize(model)
        for batch in (2, 3, 1):
            fast(torch.randn(batch, 784, 24)).square().mean().backward()
            yield gradients_of(model)

    assert_same_training(script)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.factor, None


def test_a_function_with_its_own_backward_runs_between_compiled_parts(lenient, capsys):
    def script(optimize):
        model = Lambda(lambda m, x: m.b(Reversed.apply(m.a(x) * 4, m.factor)), a=mlp(), b=mlp(), factor=2.0)
        fast = optimize(model)
        for batch, model.factor in [(3, 2.0), (5, 2.0), (5, 0.5)]:
            fast(torch.randn(batch, 6)).sum().backward()
            yield gradients_of(model)

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"]) == (3, 3)
    (warning,) = warnings_in(capsys)
    assert "Reversed.apply (it has a backward of its own)" in warning


bound_early = Reversed.apply


def hooked(m, x):
    y = m.a(x)
    y.register_hook(lambda gradient: gradient * 2)
    return m.b(y)


def with_its_own_slope(m, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(m.a(x).sum(), x, create_graph=True)
    return m.b(slope)


def with_saving_hooks(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        return m.b(m.a(x))


def into_a_buffer(m, x):
    return m.b(m.state.detach_().copy_(m.a(x)))


def with_binary_weights(m, x):
    weight = m.b[0].weight
    before = weight.data.clone()
    weight.data.sign_()
    y = m.b(m.a(x))
    weight.data.copy_(before)
    return y


FOR_PYTORCH = {
    "binary weights": with_binary_weights,
    "bound early": lambda m, x: m.b(bound_early(m.a(x) * 4, 2.0)),
    "a tensor's hook": hooked,
    "a module's hook": lambda m, x: m.b(m.hooked(m.a(x))),
    "its own slope": with_its_own_slope,
    "saving hooks": with_saving_hooks,
    "reentrant": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
    "statistics in a checkpoint": lambda m, x: checkpoint(m.norm, m.a(x), use_reentrant=False),
    "into a buffer": into_a_buffer,
    "sparse": lambda m, x: m.a(x) * m.table(x.argmax(1)),
}


@pytest.mark.parametrize("name", FOR_PYTORCH)
def test_what_only_pytorch_can_differentiate(lenient, name, capsys):
    def script(optimize):
        parts = {"norm": nn.BatchNorm1d(6), "table": nn.Embedding(6, 6, sparse=True)}
        model = Lambda(FOR_PYTORCH[name], a=mlp(), b=mlp(), hooked=mlp(), state=torch.zeros(3, 6), **parts)
        model.hooked.register_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * 2,))
        fast = optimize(model)
        for _ in range(3):
            fast(torch.randn(3, 6)).square().sum().backward()
            yield (
                [gradient if gradient is None else gradient.to_dense() for gradient in gradients_of(model)],
                model.state_dict(),
            )

    sol.config["verify"] = True
    assert_same_training(script)
    assert warnings_in(capsys)


def test_second_derivatives_and_batched_gradients_come_from_pytorch(capsys):
    def script(optimize):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(6), nn.Softplus())
        fast, x = optimize(model), torch.randn(4, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(fast(fast(x)).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, model[0][0].weight.grad, model.state_dict()
        yield torch.autograd.functional.jacobian(fast, x, vectorize=True)

    with pytest.raises(sol.Error, match="create_graph"):
        assert_same_training(script)
    sol.config["strict"] = False
    with counting() as added:
        assert_same_training(script, share=1e-3)
    assert added["fallback_ops"] > 0
    assert "backward pass of Sequential runs in PyTorch" in warnings_in(capsys)[0]


def bytes_saved_by(run):
    sizes = {}

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return run(), sum(sizes.values())


def test_a_checkpoint_inside_the_model_saves_only_its_input():
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False) if m.saves_memory else block(x)
        return x

    blocks = nn.ModuleList(nn.Sequential(mlp(), nn.Dropout(0.2), nn.LayerNorm(6), mlp()) for _ in range(3))
    model, x, found = Lambda(forward, blocks=blocks, saves_memory=False), torch.randn(1000, 6), []
    fast = sol.optimize(model)
    for model.saves_memory in (False, True):
        torch.manual_seed(1)
        y, saved = bytes_saved_by(lambda: fast(x))
        found.append((torch.autograd.grad(y.square().sum(), list(model.parameters())), saved / x.nbytes))
    torch.testing.assert_close(found[1][0], found[0][0], rtol=1e-3, atol=1e-3)
    assert 3 < found[1][1] < 3.5 < 15 < found[0][1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wait", [False, True])
def test_a_checkpoint_around_the_model(reentrant, wait):
    def script(optimize):
        model = nn.Sequential(nn.BatchNorm1d(6), mlp(), nn.Dropout(0.3), mlp())
        fast = optimize(model)
        for _ in range(2):
            checkpoint(
                fast, x := torch.randn(5, 6, requires_grad=True), use_reentrant=reentrant
            ).square().sum().backward()
            yield x.grad, gradients_of(model), model.state_dict()

    sol.config["framework_rng"], sol.config["verify"], sol.config["wait"] = True, True, wait
    assert_same_training(script)


def test_verification_allows_for_a_network_that_magnifies_rounding_errors():
    sol.config["verify"], sol.config["libraries"] = True, "never"  # PyTorch's own matmul would round as it does.
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(30, 30), nn.BatchNorm1d(30, eps=1e-9))))
    x = 100 + torch.randn(3, 30) / 100
    with counting() as added:
        ours = sol.optimize(model)(x)
    assert (added["compiled_calls"], model[1].num_batches_tracked) == (1, 1)
    assert (ours - model(x)).abs().max() > 2e-3


def notes_its_task(m, x):
    m.task = m.task or "regression"
    return m.a(x)


def starts_an_average(m, x):
    m.average.lerp_(x.mean(0), 0.1 if m.task else 1.0)
    return notes_its_task(m, x)


def counts_its_steps(m, x):
    m.task = (m.task or 0) + 1
    return m.a(x)


@pytest.mark.parametrize(("forward", "eager"), [(notes_its_task, 0), (starts_an_average, 1), (counts_its_steps, 2)])
def test_a_first_step_that_changes_python_state(lenient, forward, eager):
    def script(optimize):
        model = Lambda(forward, a=mlp(), task=None, average=torch.zeros(6))
        fast = optimize(model)
        for _ in range(2):
            fast(torch.randn(3, 6)).sum().backward()
            yield gradients_of(model), model.task, model.average

    with counting() as added:
        assert_same_training(script)
    assert (added["eager_calls"], added["compiled_calls"]) == (eager, 2 - eager)


def test_examples_compile_for_training_too():
    with counting() as early:
        fast = sol.optimize(mlp(7), [torch.empty(2, 7)])
    with counting() as late:
        fast(torch.randn(3, 7)).sum().backward()
        with torch.no_grad():
            fast(torch.randn(3, 7))
    assert (requests(early), requests(late), late["compiled_calls"]) == (2, 0, 2)


@contextlib.contextmanager
def without_the_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("runs_backward", [False, True])
def test_saved_tensors_are_freed_with_the_pass_or_the_result(runs_backward):
    fast = sol.optimize(nn.Sequential(deep(), nn.Sigmoid()))
    for _ in range(2):
        with without_the_collector():
            y = fast(x := torch.randn(2, 600))
            references = [weakref.ref(x.untyped_storage())]
            del x
            if runs_backward:
                y.sum().backward()
            else:
                references.append(weakref.ref(y.untyped_storage()))
                del y
            assert [reference() for reference in references] == [None] * len(references)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_deep_recorded_graph_is_freed_without_recursion(site):
    script = """if True:
        import sol, threading, torch
        sol.config["compile"] = False
        model = sol.optimize(torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(3000)]))
        threading.stack_size(1 << 18)
        thread = threading.Thread(target=lambda: print(model(torch.ones(4)).requires_grad))
        thread.start(), thread.join()"""
    process = site.python("-c", script)
    assert (process.communicate()[0], process.returncode) == ("True\n", 0)
