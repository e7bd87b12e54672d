"""The public ops' gradients: JAX's bits, an error like PyTorch's own, and a refusal by name where there is none."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as plain

from samesum import Passes, jax_reference, torch_backend
from samesum.testing import assert_same_bits, check_batch_invariant
from samesum.torch_backend import PassBackend, add_norm, linear, norm, quantize, quantize_weight, scaled_linear
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.softmax_attention.softmax import visible
from tests.values import gaussian

FP8 = {"scheme": "fp8-token"}
WITH_DOTS = ("linear", "attention", "logprobs", "all_gather_matmul", "matmul_reduce_scatter")


def by_formula(name, *x, **options):
    """In PyTorch's own ops."""
    if name == "linear":
        return plain.linear(*x, options.get("bias"))
    if name in ("norm", "add_norm"):
        normed = plain.rms_norm(total := sum(x[:-1]), x[-1].shape, x[-1], 1e-5)
        return normed if name == "norm" else (normed, total)
    if name == "swiglu":
        return plain.silu(x[0].chunk(2, -1)[0]) * x[0].chunk(2, -1)[1]
    if name == "rope":
        (low, high), half = x[0].chunk(2, -1), x[0].shape[2] // 2
        angles = torch.tensor(options["positions"])[:, None, None] * 1e4 ** -(torch.arange(half).double() / half)
        cos, sin = angles.cos().to(low), angles.sin().to(low)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    if name == "logprobs":
        logits = (x[0] @ x[1].T).to(torch.promote_types(x[0].dtype, torch.float32)) / options["temperature"]
        return logits.log_softmax(1)[range(len(logits)), options["targets"]]
    heads = []
    for own in zip(*(each.transpose(0, 1).split(options["lengths"], 1) for each in x), strict=True):
        keys = torch.arange(own[0].shape[1], device=x[0].device)
        mask = visible(keys, keys[:, None], options.get("window"))
        heads.append(plain.scaled_dot_product_attention(*own, mask, enable_gqa=True))
    return torch.cat(heads, 1).transpose(0, 1)


def attention_case(heads, kv_heads, size, lengths, **options):
    return "attention", [(sum(lengths), n, size) for n in (heads, kv_heads, kv_heads)], {"lengths": lengths, **options}


# The op, its operands' shapes, and its options. A shape among those is an operand too.
CASES = [
    ("linear", [(2, 75, 40), (72, 40)], {"bias": (72,), "leaves": 2, "output_leaves": 4}),
    ("norm", [(300, 72), (72,)], {}),
    ("add_norm", [(2, 3, 40), (2, 3, 40), (40,)], {}),
    ("swiglu", [(5, 100)], {}),
    ("rope", [(3, 2, 24)], {"positions": [4, 0, 39]}),
    attention_case(4, 2, 24, [70, 1, 3]),
    attention_case(2, 1, 16, [150], window=70),
    ("logprobs", [(21, 24), (333, 24)], {"targets": list(range(12, 333, 16)), "temperature": 2.5}),
]
# These reach the kernels' large tiles, and each of attention's.
ON_A_GPU = [
    ("linear", [(300, 2048), (2048, 2048)], {"output_leaves": 8}),
    ("norm", [(300, 5000), (5000,)], {}),
    attention_case(4, 2, 128, [600, 1, 130]),
    attention_case(3, 1, 64, [333, 64], window=100),
    attention_case(2, 2, 256, [140], window=33),
    attention_case(2, 1, 128, [290], window=130, bits_version=1),
    ("logprobs", [(200, 128), (20000, 128)], {"targets": list(range(0, 20000, 100)), "temperature": 4.0}),
]


def bound(function, options):
    """A function of the operands alone."""
    names = [name for name, value in options.items() if isinstance(value, tuple)]

    def call(*x):
        given = len(x) - len(names)
        return function(*x[:given], **options | dict(zip(names, x[given:], strict=True)))

    return call


def torch_gradients(function, inputs, grads):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = jax.tree.leaves(function(*inputs))
    return torch.autograd.grad(results, inputs, [grad.to(x) for grad, x in zip(grads, results, strict=True)])


def check_gradients(name, shapes, options, dtype, device, arithmetic):
    shapes = [*shapes, *(value for value in options.values() if isinstance(value, tuple))]
    arrays = [gaussian(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    predicted = bound(getattr(jax_reference, name), options | ({"arithmetic": arithmetic} if name in WITH_DOTS else {}))
    results, pull_back = jax.vjp(lambda *x: jax.tree.leaves(predicted(*x)), *arrays)
    grads = [gaussian(x.shape, x.dtype, 9 + seed) for seed, x in enumerate(results)]
    inputs, arrived = ([to_torch(x, device) for x in own] for own in (arrays, grads))
    found = torch_gradients(bound(getattr(torch_backend, name), options), inputs, arrived)
    for index, (own, expected) in enumerate(zip(found, pull_back(grads), strict=True)):
        assert_same_bits(own, expected, what=f"the gradient of operand {index}")
    if dtype != "float32":
        most = 2.25 if options.get("output_leaves") == 8 else 2  # that tree rounds 4 times, and PyTorch once
        formula = bound(partial(by_formula, name), options)
        true, theirs = (torch_gradients(formula, own, arrived) for own in ([x.double() for x in inputs], inputs))
        for exact, ours, pytorchs in zip(true, found, theirs, strict=True):
            assert (ours - exact).norm() <= most * (pytorchs - exact).norm() < 0.1 * exact.norm()


def case_id(case):
    return f"{case[0]} {case[1][0]}"


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_an_ops_gradients_have_jaxs_bits_and_at_most_twice_pytorchs_error(case, device, arithmetic):
    check_gradients(*case, "bfloat16", device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "bfloat16") for case in ON_A_GPU), *((CASES[i], x) for i in (0, 5, 7) for x in ("float16", "float32"))],
    ids=lambda x: x if isinstance(x, str) else case_id(x),
)
def test_other_sizes_and_dtypes(case, dtype):
    check_gradients(*case, dtype, "cuda", "hopper")


def test_an_inputs_gradient_does_not_depend_on_the_batch(device):
    weight, gain = (to_torch(gaussian(shape, "bfloat16"), device) for shape in ((128, 40), (40,)))

    def mlp(x):
        return torch_backend.swiglu(linear(norm(x, gain), weight, output_leaves=4))

    check_batch_invariant(mlp, to_torch(gaussian((70, 40), "bfloat16", 1), device), backward=True)


def test_logprobs_never_hold_all_logits():
    hidden, head = (torch.randn(n, 8).bfloat16().requires_grad_() for n in (2048, 1 << 15))
    with torch.profiler.profile(profile_memory=True) as profile:
        torch_backend.logprobs(hidden, head, [5] * 2048).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])
    assert head.grad.any() and 1 << 20 < held.max() < 2048 * len(head) * 4 // 2


def scatter_and_norm(x, residual, weight, order):
    return jax_reference.add_norm(jax_reference.reduce_scatter(x, order=order), residual, weight)


def gathered(results):
    return jax_reference.all_gather(results[0], rows=7), results[1]


ORDER = {"order": "pairwise-narrow"}
# A rank's call, the reference's, and the shapes. One that starts with 3 has a part for each rank.
SHARDED = {
    "all_reduce": (lambda g, x: g.all_reduce(x), jax_reference.all_reduce, [(3, 7, 8)]),
    "all_reduce_": (lambda g, x: g.all_reduce_(x * 1), jax_reference.all_reduce, [(3, 7, 8)]),
    "reduce_scatter": (lambda g, x: g.reduce_scatter(x), jax_reference.reduce_scatter, [(3, 7, 8)]),
    "all_gather": (lambda g, x: g.all_gather(x, rows=7), partial(jax_reference.all_gather, rows=7), [(3, 3, 8)]),
    "all_gather_matmul": (
        lambda g, a, b: g.all_gather_matmul(a, b, rows=7, **ORDER),
        partial(jax_reference.all_gather_matmul, rows=7, **ORDER),
        [(3, 3, 40), (3, 40, 24)],
    ),
    "matmul_reduce_scatter": (
        lambda g, a, b: g.matmul_reduce_scatter(a, b, dim=1),
        partial(jax_reference.matmul_reduce_scatter, dim=1),
        [(3, 2, 7, 40), (3, 40, 24)],
    ),
    "all_reduce_norm": (lambda g, *x: g.all_reduce_norm(*x), jax_reference.all_reduce_norm, [(3, 7, 8), (7, 8), (8,)]),
    "reduce_scatter_norm": (
        lambda g, *x: g.reduce_scatter_norm(*x, **ORDER),
        partial(scatter_and_norm, **ORDER),
        [(3, 7, 8), (3, 3, 8), (8,)],
    ),
    "norm_all_gather": (
        lambda g, *x: g.norm_all_gather(*x, rows=7),
        lambda *x: gathered(jax_reference.add_norm(*x)),
        [(3, 3, 8), (3, 3, 8), (8,)],
    ),
}


@pytest.mark.parametrize("name", SHARDED)
def test_a_collectives_gradients_have_jaxs_bits(name, ranks, arithmetic):
    call, predicted, shapes = SHARDED[name]
    arrays = [gaussian(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)]
    predicted = partial(predicted, arithmetic=arithmetic) if name in WITH_DOTS else predicted
    results, pull_back = jax.vjp(lambda *x: jax.tree.leaves(predicted(*x)), *arrays)
    grads = [gaussian(x.shape, x.dtype, 9 + seed) for seed, x in enumerate(results)]
    expected = list(map(np.asarray, pull_back(grads)))

    def job(group):
        inputs, arrived, wanted = (
            [to_torch(x[group.rank] if len(x) == 3 else x, group.device) for x in own]
            for own in (arrays, grads, expected)
        )
        with group.channel.patiently():
            found = torch.autograd.grad(call(group, *(x.requires_grad_() for x in inputs)), inputs, arrived)
        for own, true in zip(found, wanted, strict=True):
            assert_same_bits(own, true)

    ranks.run(job, world_size=3)


def test_a_column_parallel_input_has_one_gradient_at_any_tp_size(ranks):
    arrays = [gaussian(shape, "bfloat16", seed) for seed, shape in enumerate([(8, 40), (256, 40), (8, 256)])]

    def job(group):
        x, weight, grad = (to_torch(own, group.device) for own in arrays)
        weight, grad = weight.chunk(group.size)[group.rank], grad.chunk(group.size, 1)[group.rank]
        leaves, x = {"output_leaves": 8 // group.size}, x.requires_grad_()
        with group.channel.patiently():
            shard = group.reduce_scatter(x * (group.rank == 0))
            results = (
                linear(group.vary(x, **ORDER), weight, **leaves),
                group.all_gather_matmul(shard, weight.T, **ORDER, **leaves),
            )
            plain_form, fused = (torch.autograd.grad(y, x, grad)[0] for y in results)
        return plain_form, fused

    [(expected, _)], (first, *_) = ranks.run(job, world_size=1), ranks.run(job, world_size=4)
    for found in first:
        assert_same_bits(found, expected)


def operands(x, w):
    (a, a_scale), (b, b_scale) = quantize(x.detach(), **FP8), quantize_weight(w.detach(), **FP8)
    return a, b.T, a_scale * x[0, 0].float(), b_scale.T


REFUSED = {
    "quantize": lambda g, x, w: quantize(x, **FP8)[0],
    "quantize_weight": lambda g, x, w: quantize_weight(w, **FP8)[1],
    "scaled_linear": lambda g, x, w: scaled_linear(x, *quantize_weight(w.detach(), **FP8), **FP8),
    "scaled_matmul": lambda g, x, w: torch_backend.scaled_matmul(*operands(x, w), **FP8),
    "all_gather_scaled_matmul": lambda g, x, w: g.all_gather_scaled_matmul(*operands(x, w), **FP8),
    "scaled_matmul_reduce_scatter": lambda g, x, w: g.scaled_matmul_reduce_scatter(*operands(x, w), **FP8),
    "all_reduce_norm_quantize": lambda g, x, w: g.all_reduce_norm_quantize(x, None, w[0], **FP8)[1],
}


def inputs(device="cpu"):
    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 32, dtype=torch.bfloat16).to(device)
    return torch.randn(4, 32).to(layer.weight).requires_grad_(), layer.weight


def test_every_public_op_is_covered():
    others = {"Group", "PassBackend", "Ranks", "launch", "nn", "agreed", "empty", "fork", "from_process_group"}
    others |= {"imitating", "synchronize", "tuned", "vary"}
    methods = {name for name in dir(torch_backend.Group) if not name.startswith("_")}
    assert {*torch_backend.__all__, *methods} - others == {*REFUSED, *SHARDED, *(name for name, *_ in CASES)}


def test_in_fp8_the_forward_call_keeps_its_bits_and_the_backward_pass_names_the_op(ranks):
    def job(group):
        for name, call in REFUSED.items():
            with torch.no_grad():
                expected = call(group, *inputs(group.device))
            x, w = inputs(group.device)
            assert_same_bits(result := call(group, x, w), expected, what=name)
            with pytest.raises(NotImplementedError, match=f"samesum's {name} has no backward pass"):
                (result.float().sum() + x.sum() + w.sum()).backward()

    ranks.run(job, world_size=2)


def test_a_change_in_place_cannot_change_a_gradient_unseen(cpu_ranks):
    x, w = inputs()

    def job(group):
        loss = (w * (factor := torch.ones_like(w))).sum()
        group.all_reduce_(factor)
        normed, sums = add_norm(x, x, w[0])
        sums.mul_(2)
        for each in (loss, normed.sum()):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                each.backward()
        return w

    assert not cpu_ranks.run(job, world_size=2)[0].requires_grad


def test_other_kinds_of_derivative_are_refused():
    x, w = inputs()
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        torch.autograd.grad(linear(x, w).sum(), x, create_graph=True)[0].sum().backward()
    x, w = x.detach(), w.detach()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="linear has no forward-mode"):
        linear(forward_ad.make_dual(x, x), w)
    with pytest.raises(NotImplementedError, match=r"does not run under torch\.func"):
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


def test_a_rewritten_graph_that_changes_its_input_refuses_a_gradient(cpu_ranks):
    def job(group):
        torch._dynamo.reset()
        x, w = inputs()
        step = torch.compile(lambda calls: norm(group.all_reduce(x * calls.add_(1)), w[0]), backend=PassBackend())
        with pytest.raises(NotImplementedError, match="a graph that changes its inputs"):
            step(torch.zeros(())).sum().backward()

    cpu_ranks.run(job, world_size=2)
