"""Each released bits version can be had again, and the newest 2^x is the GPU's."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from samesum import BITS_VERSION, Engine, InputError, jax_reference, testing, torch_backend
from samesum.core.diff.recordings import Recording
from samesum.experiments.tools.record_hardware import digest
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.kernels import online_softmax
from samesum.torch_backend.ops.functions import instruction_exp2
from tests.values import gaussian

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
TOKENS = [(37 * i + 5) % 1003 for i in range(70)]
PINNED = {
    1: {"cpu": "6ea44fcc37da9a9c4f18550c", "cuda": "57ba2a405e79e59cd0749dba"},
    2: {"cpu": "1314489503c76bbe52353d5d", "cuda": "f9573e88fc872b87a3bafbff"},
}


@pytest.mark.parametrize("version", range(1, BITS_VERSION + 1))
def test_the_engine_has_the_pinned_bits_in_prefill_and_in_decode(device, version, monkeypatch):
    monkeypatch.setenv("SAMESUM_BITS_VERSION", {1: "2", 2: "none"}[version])
    with Engine("tiny", layers=1, device=device, bits_version=version) as engine:
        assert digest(np.float32(engine.score([TOKENS])[0].logprobs)) == PINNED[version][device]
        [new] = engine.generate([TOKENS], max_tokens=4)
        assert engine.score([TOKENS + new.token_ids])[0].logprobs[-4:] == new.logprobs


def test_the_environment_chooses_for_a_program_that_cannot_be_edited(monkeypatch):
    q = gaussian((70, 2, 16), "bfloat16")
    first, newest = (jax_reference.attention(q, q, q, arithmetic="exact", bits_version=n) for n in (1, None))
    assert (first != newest).any()
    monkeypatch.setenv("SAMESUM_BITS_VERSION", "1")
    testing.assert_same_bits(jax_reference.attention(q, q, q, arithmetic="exact"), first)
    testing.assert_same_bits(torch_backend.attention(*[to_torch(q)] * 3), first)
    [logprobs] = torch_backend.nn.CausalLM.from_pretrained("tiny", layers=1).logprobs([TOKENS])
    with Engine("tiny", layers=1, device="cpu") as engine:
        assert engine.score([TOKENS])[0].logprobs == logprobs.tolist()
    assert digest(logprobs.detach().numpy()) == PINNED[1]["cpu"]
    monkeypatch.setenv("SAMESUM_BITS_VERSION", "one")
    with pytest.raises(InputError, match="SAMESUM_BITS_VERSION is 'one'; use 1 or 2"):
        Engine()
    for wrong in (3, True, 1.5):
        with pytest.raises(InputError, match=f"the bits version is {wrong}"):
            Engine(bits_version=wrong)


def test_diff_warns_of_two_versions_also_in_a_recording_that_names_none(samesum, tmp_path):
    flags = ("--layers", 1, "--device", "cpu", "--prompt", "Sums have an order.", "--save", "runs")
    status, out, err = samesum("diff", "--left", "--bits-version 1", *flags)
    assert status == 1 and "op attention" in out and "bits versions 1 and 2" in err
    old = (tmp_path / "runs/left.safetensors").read_bytes().replace(b"bits_version", b"never_stated")
    assert Recording.parse(old, "old").bits_version == 1 == Recording.load("runs/left.safetensors").bits_version


def test_where_the_version_changes_no_bit(samesum):
    flags = ("--layers", 1, "--device", "cpu", "--prompt", "Sums have an order.")
    status, _, err = samesum("diff", "--left", "--bits-version 1", "--dtype", "float32", *flags)
    assert status == 0 and "version" not in err
    with pytest.warns(UserWarning, match="--bits-version has no effect with --invariance off"):
        Engine(invariance="off", bits_version=1)


def test_the_instructions_corners_and_error_in_both_backends():
    corners = {-0.0: 1, -1: 0.5, -1e-8: 1, -126: 2.0**-126, -126.00001: 0, 128: np.inf, -np.inf: 0, np.nan: np.nan}
    x = np.concatenate([np.float32(list(corners)), np.random.default_rng(0).uniform(-126, 128, 50000).astype("f")])
    found = np.asarray(jax_reference.exp2(x))
    testing.assert_same_bits(instruction_exp2(to_torch(x)), found)
    testing.assert_same_bits(found[: len(corners)], np.float32(list(corners.values())))
    np.testing.assert_allclose(found[len(corners) :], np.exp2(x[len(corners) :].astype("d")), rtol=2**-22)
    assert jax_reference.exp2(3.0) == 8
    with pytest.raises(InputError, match=r"x is float64\[2\]; give float32"):
        jax_reference.exp2(np.ones(2))


@pytest.mark.gpu
def test_the_gpus_2_to_the_x_is_predicted_for_every_input():
    """JAX takes a sample, and the CPU path's own code, which runs on the GPU too, takes all."""

    @triton.jit
    def apply(x, out, FUNCTION: tl.constexpr):
        places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + places, FUNCTION(tl.load(x + places)))

    for first in range(-(1 << 31), 1 << 31, 1 << 26):
        x = torch.arange(first, first + (1 << 26), device="cuda").int().view(torch.float32)
        apply[(1 << 16,)](x, actual := torch.empty_like(x), online_softmax.instruction_exp2)
        predicted = instruction_exp2(x)
        wrong = (actual.view(torch.int32) != predicted.view(torch.int32)) & ~(actual.isnan() & predicted.isnan())
        assert not wrong.any(), (wrong.sum().item(), x[wrong][:4].tolist(), actual[wrong][:4].tolist())
        testing.assert_same_bits(actual[::257], jax_reference.exp2(x[::257].cpu().numpy()))
