"""Layers and launchers refuse a card that cannot run them, before they build a kernel."""

from unittest import mock

import pytest
import torch

from samesum import InputError
from samesum.core.cards import Card
from samesum.core.model.presets import PRESETS
from samesum.torch_backend import nn
from samesum.torch_backend.kernels import device, launcher
from samesum.torch_backend.nn import layout
from samesum.torch_backend.nn.latent_attention import LatentAttention


def layout_on(card, **options):
    with (
        mock.patch.object(layout, "_device", lambda *_: torch.device("cuda", 0)),
        mock.patch.object(layout, "card_of", lambda _: card),
    ):
        return nn.Layout(**options)


def test_a_layout_refuses_an_old_card_and_fp8_on_an_a100():
    with pytest.raises(InputError, match=r"Tesla T4 \(sm_75\) is too old"):
        layout_on(Card("Tesla T4", 75))
    with pytest.raises(InputError, match=r"A100 \(sm_80\) has no FP8"):
        layout_on(Card("A100", 80), quantization="fp8-token")
    assert layout_on(Card("A100", 80)).card.name == "A100"
    assert layout_on(Card("L40S", 89), quantization="fp8-token").quantization == "fp8-token"


def test_deepseeks_attention_in_float32_is_refused_on_an_a100():
    spec = PRESETS["deepseek-v2-lite"]
    on_an_a100 = nn.Layout(dtype="float32")
    on_an_a100.card = Card("A100", 80)
    with pytest.raises(InputError, match=r"A100 \(sm_80\) has 163 KiB of shared memory.* needs 180"):
        LatentAttention(spec.width, spec.blocks[0].attention, layout=on_an_a100)


def test_a_launch_on_an_old_card_never_reaches_the_compiler(monkeypatch):
    monkeypatch.setattr(device, "card_of", lambda: Card("Tesla V100", 70))
    monkeypatch.setattr(device, "card", device.card.__wrapped__)
    kernel = mock.Mock()
    with pytest.raises(InputError, match=r"Tesla V100 \(sm_70\) is too old"):
        launcher.run(kernel, (1,))
    kernel.run.assert_not_called()
