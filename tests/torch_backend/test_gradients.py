"""No op has a backward pass. Each takes tensors that require grad, and refuses a gradient by name."""

import pytest
import torch
from torch.autograd import forward_ad

from samesum import Passes, torch_backend
from samesum.testing import assert_same_bits
from samesum.torch_backend import PassBackend, add_norm, linear, norm, quantize, quantize_weight, scaled_linear

FP8 = {"scheme": "fp8-token"}


def operands(x, w):
    (a, a_scale), (b, b_scale) = quantize(x.detach(), **FP8), quantize_weight(w.detach(), **FP8)
    return a, b.T, a_scale * x[0, 0].float(), b_scale.T


CALLS = {
    "linear": lambda g, x, w: linear(x, w),
    "norm": lambda g, x, w: norm(x, w[0]),
    "add_norm": lambda g, x, w: add_norm(x.detach(), x, w[0].detach())[1],
    "swiglu": lambda g, x, w: torch_backend.swiglu(x),
    "rope": lambda g, x, w: torch_backend.rope(x[:, None], [0, 1, 2, 7]),
    "attention": lambda g, x, w: torch_backend.attention(*[x.detach()[:, None]] * 2, x[:, None]),
    "logprobs": lambda g, x, w: torch_backend.logprobs(x.detach(), w, [0, 1, 2, 7]),
    "quantize": lambda g, x, w: quantize(x, **FP8)[0],
    "quantize_weight": lambda g, x, w: quantize_weight(w, **FP8)[1],
    "scaled_linear": lambda g, x, w: scaled_linear(x, *quantize_weight(w.detach(), **FP8), **FP8),
    "scaled_matmul": lambda g, x, w: torch_backend.scaled_matmul(*operands(x, w), **FP8),
    "all_reduce": lambda g, x, w: g.all_reduce(x),
    "all_reduce_": lambda g, x, w: g.all_reduce_(x),
    "reduce_scatter": lambda g, x, w: g.reduce_scatter(x),
    "all_gather": lambda g, x, w: g.all_gather(x),
    "all_gather_matmul": lambda g, x, w: g.all_gather_matmul(x, w.T),
    "matmul_reduce_scatter": lambda g, x, w: g.matmul_reduce_scatter(x.detach(), w.T),
    "all_reduce_norm": lambda g, x, w: g.all_reduce_norm(x, None, w[0])[0],
    "reduce_scatter_norm": lambda g, x, w: g.reduce_scatter_norm(x, None, w[0])[0],
    "norm_all_gather": lambda g, x, w: g.norm_all_gather(x, None, w[0])[0],
    "all_gather_scaled_matmul": lambda g, x, w: g.all_gather_scaled_matmul(*operands(x, w), **FP8),
    "scaled_matmul_reduce_scatter": lambda g, x, w: g.scaled_matmul_reduce_scatter(*operands(x, w), **FP8),
    "all_reduce_norm_quantize": lambda g, x, w: g.all_reduce_norm_quantize(x, None, w[0], **FP8)[1],
}


def inputs(device="cpu"):
    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 32, dtype=torch.bfloat16).to(device)
    return torch.randn(4, 32).to(layer.weight).requires_grad_(), layer.weight


def test_every_public_op_is_covered():
    others = {
        "Group",
        "PassBackend",
        "Ranks",
        "launch",
        "nn",
        "agreed",
        "empty",
        "fork",
        "from_process_group",
        "imitating",
        "synchronize",
        "tuned",
    }
    methods = {name for name in dir(torch_backend.Group) if not name.startswith("_")}
    assert {*torch_backend.__all__, *methods} - others == CALLS.keys()


def test_the_forward_call_keeps_its_bits_and_the_backward_pass_names_the_op(ranks):
    def job(group):
        for name, call in CALLS.items():
            with torch.no_grad():
                expected = call(group, *inputs(group.device))
            x, w = inputs(group.device)
            assert_same_bits(result := call(group, x, w), expected, what=name)
            if result.itemsize > 1:
                result.mul_(2)
            with pytest.raises(NotImplementedError, match=f"samesum's {name} has no backward pass"):
                (result.float().sum() + x.sum() + w.sum()).backward()

    ranks.run(job, world_size=2)


def test_a_sum_in_place_cannot_change_a_gradient_unseen(cpu_ranks):
    x, w = inputs()

    def job(group):
        group.all_reduce_(doubled := 2 * x)
        with pytest.raises(NotImplementedError, match="all_reduce has no backward"):
            doubled.sum().backward()
        loss = (w * (factor := torch.ones_like(w))).sum()
        group.all_reduce_(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return w

    assert not cpu_ranks.run(job, world_size=2)[0].requires_grad


def test_other_kinds_of_derivative_are_refused_too():
    x, w = (each.detach() for each in inputs())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="linear has no forward-mode"):
        linear(forward_ad.make_dual(x, x), w)
    with pytest.raises(NotImplementedError, match="linear has no backward"):
        torch.func.grad(lambda x: linear(x, w).sum())(x)


@pytest.mark.parametrize("then", ["eager", "aot_eager"])
def test_parameters_hide_no_pattern_from_the_passes(cpu_ranks, then):
    def job(group):
        x, w = inputs()
        factors = quantize_weight(w.detach(), **FP8)

        def block(x, gain):
            y, residual = add_norm(group.all_reduce(scaled_linear(x, *factors, **FP8)), x, gain)
            return scaled_linear(y, *factors, **FP8), residual

        sites = []
        for arguments in ((x.detach(), w[0].detach()), (x, torch.nn.Parameter(w[0].detach()))):
            torch._dynamo.reset()
            backend = PassBackend(Passes(sp_min_token_num=1), then=then)
            result = torch.compile(block, backend=backend, fullgraph=True)(*arguments)[0]
            assert_same_bits(result, block(*arguments)[0])
            sites.append(backend.compiled[0].sites)
        with pytest.raises(NotImplementedError, match="scaled_linear has no backward"):
            result.sum().backward()
        return sites

    plain, with_parameters = cpu_ranks.run(job, world_size=2)[0]
    assert plain == with_parameters and plain["async-tp"] == 2
