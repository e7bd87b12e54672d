import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from samesum import Engine, InputError, LoRA, Passes, testing
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.diff.model_ops import OPS, in_sequence
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.diff.runners import RecordingRunner
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.dealing import deal
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.core.text.prompts import as_prompts
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.work import work_to_score
from tests.checkpoints import EXPERTS, save_small

PROMPTS = [(3, 4, 5, 6), (9,), (200, 7, 1)]
# Ops that only move or pick, or whose integers the logprobs show.
UNNAMED = ("sort_pairs", "spread", "all_gather", "best_logit", "softmax_terms")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("model"), **EXPERTS, mlp_only_layers=[0])


def recorded(runner, settings):
    requests = list(map(Request, PROMPTS))
    recorder = RecordingRunner(runner, PROMPTS, own := deal(requests, settings.dp)[runner.replica])
    serve(recorder, [requests[index] for index in own], settings)
    return recorder.activations


class FlipOneBit(TorchDispatchMode):
    """In the first element of the result of the op with this number."""

    def __init__(self, number):
        super().__init__()
        self.number, self.seen = number, 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "samesum" and op.__name__.partition(".")[0] not in UNNAMED:
            if self.seen == self.number:
                x = result[0] if isinstance(result, tuple) else result
                x.view(-1).view(torch.uint8)[4 * EXPERTS["num_experts_per_tok"] * (x.dtype == torch.int32)] ^= 1
            self.seen += 1
        return result


@pytest.mark.parametrize("scheme", [None, "fp8-token"])
def test_one_flipped_bit_is_found_in_any_op_of_any_layer(cpu_ranks, folder, scheme):
    checkpoint = open_checkpoint(folder, quantization=scheme)
    settings = Settings(tp=2, enforce_eager=True, passes=Passes(fuse_allreduce_rms=False))

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, CacheSize(2, 64))
        with FlipOneBit(-1) as counter:
            runs = [recorded(runner, settings)]
        for number in range(counter.seen):
            with FlipOneBit(number if group.rank else -1):
                runs.append(recorded(runner, settings))
        return runs

    clean, *faulty = (in_sequence(a + b, PROMPTS) for a, b in zip(*cpu_ranks.run(job, world_size=2), strict=True))
    found = [testing.diff(clean, run).first for run in faulty]
    places = [(2 if place.layer is None else place.layer, OPS.index(place.op)) for place in found]
    assert len(set(places)) == len(places) > 25  # each op is found as itself, not in a later one
    assert [layer for layer, _ in places] == sorted(layer for layer, _ in places)
    assert {place.ranks for place in found} == {(1, 1)}
    assert {place.ulps for place in found} <= {1, None}


def test_layouts_passes_and_backends_are_compared_with_each_other(ranks, device, folder):
    plain = Settings(device=device, enforce_eager=True, passes=Passes(sp_min_token_num=2), tp=2, dp=2)
    everything = replace(plain, enable_expert_parallel=True, enable_dbo=True, dbo_prefill_token_threshold=2)
    on_jax = Engine(folder, backend="jax", device=device)._model
    expected = on_jax.record(work_to_score(on_jax, as_prompts(PROMPTS)).requests)
    checkpoint = open_checkpoint(folder)
    for settings in (everything, replace(plain, tp=3, dp=1, max_num_batched_tokens=2)):
        job = lambda group, s=settings: recorded(TorchRunner(checkpoint, s, group, CacheSize(2, 64)), s)  # noqa: E731
        by_rank = ranks.run(job, world_size=settings.ranks, replicas=settings.dp)
        divergence = testing.diff(expected, in_sequence([x for own in by_rank for x in own], PROMPTS))
        assert divergence.first is None and len(divergence.gaps) > 25


@pytest.mark.usefixtures("borrowed_ranks")
@pytest.mark.parametrize("scheme", [None, pytest.param("fp8-token", marks=pytest.mark.slow)])
def test_with_an_adapter_each_op_has_the_references_bits(device, folder, scheme):
    spec = open_checkpoint(folder).spec
    adapter = AdapterVersion.of(dummy_adapter(spec, LoRA(r=3, alpha=5).resolve(spec), seed=1))
    options = {"device": device, "quantization": scheme, "enforce_eager": True}
    prompts = PROMPTS[:1]  # so that one replica has no request, and only serves as experts
    reference = Engine(folder, backend="jax", **options)._model.backend
    expected = reference.record(prompts, adapter)
    with Engine(folder, tp=2, dp=2, enable_expert_parallel=True, **options) as engine:
        divergence = testing.diff(expected, engine._model.backend.record(prompts, adapter))
    assert divergence.first is None and len(divergence.gaps) > 20
    first = testing.diff(expected, reference.record(prompts)).first
    assert (first.layer, first.op) == (0, "q")


def test_the_command_names_the_place_saves_the_runs_and_plots(samesum, folder):
    Path("p.jsonl").write_text('{"token_ids": [3, 4, 5]}')
    shared = ("--model", folder, "--prompts", "p.jsonl", "--backend", "jax", "--device", "cpu", "--tp", 4)
    status, out, _ = samesum("diff", *shared, "--right", "--order nccl-ring", "--save", "runs", "--plot", "gap.svg")
    assert status == 1 and "first diverge at layer 0, op attention_sum, prompt 0, token 0" in out
    assert "<svg" in Path("gap.svg").read_text()
    assert samesum("diff", "runs/left.safetensors", "runs/right.safetensors")[:2] == (1, out)
    assert samesum("diff", "runs/left.safetensors", "runs/left.safetensors").status == 0
    Path("cut.safetensors").write_bytes(Path("runs/left.safetensors").read_bytes()[:-9])
    for other, cause in (("p.jsonl", "cannot be compared"), ("cut.safetensors", "damaged"), ("none", "cannot read")):
        status, _, err = samesum("diff", "runs/left.safetensors", other)
        assert status == 2 and cause in err


def test_a_users_model(tmp_path):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 5, 4)
    with testing.record(model, tmp_path / "a.safetensors"):
        model(x)
    with testing.record(model, select=lambda y: y[0]) as part:
        model(x)
    with testing.record(model) as changed, torch.no_grad():
        model[1].bias[2] += 1
        model(x)
    first = testing.diff(tmp_path / "a.safetensors", changed).first
    assert (first.layer, first.op, first.token, first.column) == (1, "1", 0, 2)
    with pytest.raises(InputError, match=r"op 0 gave \[10, 4\] and \[5, 4\]"):
        testing.diff(changed, part)
    assert not model[0]._forward_hooks


def test_files_of_logprobs(samesum):
    def compared(left, right):
        for name, lines in (("a", left), ("b", right)):
            Path(name).write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
        status, out, err = samesum("diff", "a", "b", "--json")
        return status, json.loads(out) if out else err

    scored = [{"token_ids": [1, 2, 3], "logprobs": [-1.0, -2.0]}]
    status, gap = compared(scored, [{"token_ids": [1, 2, 3], "logprobs": [None, -1.0, -2.5]}])
    assert (status, gap["largest_gap"], gap["first_difference"], gap["equal_logprob_share"]) == (1, 0.5, [0, 2], 0.5)
    assert gap["kl_estimate"] == pytest.approx((np.exp(-0.5) - 1 + 0.5) / 2)
    generated = [[{"prompt_token_ids": [1], "token_ids": [2, last], "logprobs": [-1, -1]}] for last in (3, 4)]
    assert compared(*generated)[1]["equal_token_share"] == 0.5
    assert compared(scored, scored)[0] == 0
    for other, cause in (
        (scored * 2, "has 1 prompts"),
        ([scored[0] | {"token_ids": [1, 2, 4]}], "different prompts"),
        ([scored[0] | {"logprobs": ["x", 1]}], "b, line 1: expected"),
    ):
        status, message = compared(scored, other)
        assert status == 2 and cause in message


def with_gaps(gaps, *, in_fp8=False):
    """Make a recording in bf16 whose ops are about these shares above 1."""
    ops = {f"op{index}": 1 + gap for index, gap in enumerate(gaps)} | ({"mlp_quantized": 1} if in_fp8 else {})
    return Recording([Activation(0, op, None, np.arange(1), np.full((1, 4), x, "bfloat16")) for op, x in ops.items()])


def test_a_gap_that_creeps_up_is_rounding_only_if_both_runs_are_in_fp8():
    creeping, level = [0.008, 0.016, 0.05, 0.13], [0] * 4
    assert testing.diff(with_gaps(level), with_gaps(creeping)).jump.op == "op2"
    assert testing.diff(with_gaps(level), with_gaps(creeping, in_fp8=True)).jump.op == "op2"
    assert not testing.diff(with_gaps(level, in_fp8=True), with_gaps(creeping, in_fp8=True)).jump


def test_many_roundings_may_add_up():
    assert not testing.diff(with_gaps([0] * 100), with_gaps(0.008 * np.sqrt(np.arange(1, 101)))).jump


@pytest.mark.slow
def test_fp8_is_no_rounding_of_a_real_model(samesum, smollm2):
    shared = ("--model", smollm2, "--layers", 4, "--device", "cpu", "--prompt", "hello there, the order of a sum")
    status, out, _ = samesum("diff", *shared, "--right", "--quantization fp8", "--allow-rounding")
    assert status == 1 and "past rounding at layer 0" in out
