"""What each parameter holds of the whole tensors, and the one way by which weights get there."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.tensors import EMBEDDING, HEAD, tensor_shapes
from samesum.core.model.updates import updated
from samesum.torch_backend import nn
from samesum.torch_backend.nn.weights.loading import copy_weights
from samesum.torch_backend.nn.weights.readers import CheckpointReader
from samesum.torch_backend.nn.weights.shards import shards_of
from tests.specs import GROUPED, SPARSE, SPEC, WINDOWED


def test_the_ranks_hold_each_element_once_apart_from_their_copies(cpu_ranks):
    one_expert = replace(SPARSE, mixer=replace(SPARSE.mixer, count=1, chosen=1))
    [latent] = open_checkpoint("deepseek-v2-lite", layers=1).spec.blocks
    latent = replace(WINDOWED, attention=replace(latent.attention, heads=3))
    spec = replace(SPEC, blocks=(GROUPED, WINDOWED, one_expert, latent), tied_head=False)

    def job(group):
        shards = shards_of(nn.CausalLM(spec, layout=nn.Layout(group)))
        return [span.without_copies() for shard in shards if not shard.is_placeholder for span in shard.spans]

    holders = {name: np.zeros(shape, int) for name, shape in tensor_shapes(spec)}
    for spans in cpu_ranks.run(job, world_size=3):
        for span in spans:
            holders[span.name][span.slices] += 1
    assert [name for name, counts in holders.items() if (counts != 1).any()] == []


@pytest.mark.parametrize("scheme", [None, "fp8-block", "fp8-tensor"])
def test_an_update_gives_the_bits_of_a_first_load_and_moves_nothing(tmp_path, scheme):
    old = open_checkpoint("tiny-moe", layers=1, quantization=scheme)
    every_other_name = list(dict(tensor_shapes(old.spec)))[::2]
    new = updated(old, [(name, -3 * old.read(name, "float32")) for name in every_other_name], tmp_path)
    model, expected = (nn.CausalLM(old.spec, layout=nn.Layout(quantization=scheme)) for _ in range(2))
    nn.load_weights(expected, new)
    nn.load_weights(model, old)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]

    copy_weights(shards_of(model), CheckpointReader(new), new.updates)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    for name, tensor in expected.state_dict().items():
        assert torch.equal(model.state_dict()[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_a_head_alone_reads_the_embedding_of_a_tied_checkpoint():
    checkpoint = Checkpoint("tied", SPEC)
    head = nn.Head(SPEC.vocabulary, SPEC.width, layout=nn.Layout(dtype="float32"))
    nn.load_weights(head, checkpoint, prefix=HEAD.removesuffix(".weight"))
    assert (head.weight.detach().numpy() == checkpoint.read(EMBEDDING, "float32")).all()
