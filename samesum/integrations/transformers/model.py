"""Patching and its undoing, and the forward passes of the whole model and of its decoder.

The decoder's layers keep their own forward, and every module that holds others is still called. So gradient
checkpointing and FSDP2 see what they saw before.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from samesum.core.errors import InputError, require_choice, require_positive_number
from samesum.core.model.context import with_context
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.core.numerics.versions import chosen_version
from samesum.core.settings.filters import checked_entropy, checked_filters
from samesum.core.training.prefix_tree import PrefixTree
from samesum.integrations.transformers import layers
from samesum.integrations.transformers.decay_rates import restore_decay_rates
from samesum.integrations.transformers.loss import LOSS_OPTIONS, causal_loss, predicting_places
from samesum.integrations.transformers.modules import (
    count_parameters,
    decoder_of,
    is_patched,
    parts_of,
    require_modules,
    require_tensors,
    spec_of,
    unwrapped,
)
from samesum.integrations.transformers.padding import find_sequences, require_within
from samesum.integrations.transformers.peft import without_peft
from samesum.integrations.transformers.precision import LayerDtype, hidden_from_casts, is_sharded
from samesum.integrations.transformers.saving import forget_angles, keep_angles
from samesum.integrations.transformers.sharing import shared_batch, spread
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe, to_torch
from samesum.torch_backend.nn.batch import batch_of
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_samesum_patch"
_HARMLESS = ("use_cache", "cache_position")
_AS_POSITION_IDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Patch(NamedTuple):
    """What a patched model keeps of its patch."""

    spec: ModelSpec
    bits_version: int
    share_prefixes: bool
    max_model_len: int | None
    description: tuple[Any, ...]  # of the model when the spec was read, as `_describe` gives it


def _refuse_others(options: dict[str, Any], has_positions: bool) -> None:
    """Raise `InputError` for a keyword of transformers that would have an effect which the patch does not give."""
    for name, value in options.items():
        is_idle = value is None or value is False or (name == "token_type_ids" and not value.any())
        if is_idle or name in _HARMLESS or (name in _AS_POSITION_IDS and has_positions):
            continue
        if name in ("past_key_values", "cache"):
            raise InputError("a patched model keeps no KV cache; generate with samesum.Engine, or give use_cache=False")
        remedy = ", and so no auxiliary loss; set router_aux_loss_coef to 0" if name == "output_router_logits" else ""
        raise InputError(f"a patched model does not take {name}{remedy}")


def _require_ids(input_ids: Any) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or input_ids.dtype not in (torch.int32, torch.int64):
        kind = describe(input_ids) if isinstance(input_ids, Tensor) else f"a {type(input_ids).__name__}"
        raise InputError(f"input_ids is {kind}; give a tensor of integers [batch, tokens]")


def _describe(model: Any) -> tuple[Any, ...]:
    """Return what a model's spec depends on. The config is text, because a user's array on it cannot be compared."""
    return repr(model.config.to_dict()), model.lm_head.weight.shape[0], count_parameters(model)


def _current(model: Any) -> Patch:
    """Return the model's patch, after renewing it if need be.

    Since the last call the config or the tensors may have changed, or the `kernels` package may have reset the norms.
    """
    require_modules(model)
    last = getattr(model, _MARK)
    if _describe(model) != last.description or not all(is_patched(part.module) for part in parts_of(model, last.spec)):
        patch(model, share_prefixes=last.share_prefixes)
    return getattr(model, _MARK)


@torch.compiler.disable
def _decoder(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    output_hidden_states: bool | None = None,
    return_dict: bool | None = None,
    layer_dtype: LayerDtype | None = None,
    tree: PrefixTree | None = None,
    **options: Any,
) -> Any:
    """Stand in for the decoder's forward pass.

    The layers see one row, of all sequences without their padding. The padding comes out as zeros.
    `logprobs` gives a `tree` if it has laid out the tokens as one already.
    """
    decoder = decoder_of(model)
    state = _current(model)
    spec = state.spec
    routers = {"output_router_logits": getattr(decoder.config, "output_router_logits", False)}
    _refuse_others(routers | options, position_ids is not None)
    if (input_ids is None) == (inputs_embeds is None):
        raise InputError("give input_ids or inputs_embeds, and not both")
    if inputs_embeds is None:
        _require_ids(input_ids)
    inputs: Any = input_ids if inputs_embeds is None else inputs_embeds
    shape = tuple(inputs.shape[:2])
    sequences = find_sequences(shape, attention_mask, position_ids)
    require_within(sequences.lengths if tree is None else tree.stops, spec)
    shared = None
    if state.share_prefixes and tree is None and input_ids is not None:
        shared = shared_batch(input_ids, sequences, reads_last=True)

    rows = inputs.flatten(0, 1)
    has_padding = len(sequences.places) < len(rows)
    places = to_torch(sequences.places, inputs.device) if has_padding else None
    if shared is None:
        x = (rows if places is None else rows[places])[None]
    else:
        x = to_torch(shared.tokens, inputs.device)[None]
        tree = shared.tree
    x = decoder.embed_tokens(x) if inputs_embeds is None else layers.in_autocast_dtype(x)
    require_choice("dtype", dtype_name(x.dtype), DTYPES)
    states = [x if layers.scales_itself(decoder.embed_tokens) else layers.with_embedding_scale(x, spec)]

    attention_specs = spec.attentions
    batch = batch_of(attention_specs, tree or PrefixTree.unshared(sequences.lengths), x.device)
    layer_dtype = layer_dtype or LayerDtype()
    # In a tuple, FSDP would cast the RoPE tables.
    for_layers = SimpleNamespace(batch=batch, bits_version=state.bits_version, layer_dtype=layer_dtype)
    keywords = {"samesum_batch": for_layers} if spec.has_states else {}
    keeps_all = decoder.config.output_hidden_states if output_hidden_states is None else output_hidden_states
    for layer in decoder.layers:
        x = layer_dtype.restored(layer(states[-1], position_embeddings=for_layers, **keywords))
        states = [*states, x] if keeps_all else [x]
    states[-1] = layer_dtype.restored(decoder.norm(states[-1]))

    if shared is not None:
        states = [spread(x.squeeze(0), shared.row_of_tokens)[None] for x in states]
    if places is not None:
        states = [x.new_zeros((1, len(rows), x.shape[2])).index_copy(1, places, x) for x in states]
    states = [x.view(*shape, x.shape[2]) for x in states]
    output = BaseModelOutputWithPast(last_hidden_state=states[-1], hidden_states=tuple(states) if keeps_all else None)
    return output.to_tuple() if return_dict is False else output


def _run_decoder(model: Any, **inputs: Any) -> Any:
    """Call the decoder, and undo a cast of its last hidden states."""
    layer_dtype = LayerDtype()
    output = decoder_of(model)(**inputs, layer_dtype=layer_dtype)
    output.last_hidden_state = layer_dtype.restored(output.last_hidden_state)
    return output


def _score_rows(model: Any, tokens: Tensor, targets: Tensor, tree: PrefixTree, options: dict[str, Any]) -> Tensor:
    """Run a tree's rows, which read `tokens` [T]. Return the logprobs of `targets` [N], or with the entropies [2 N]."""
    targets = ops.in_range(targets, stop=model.lm_head.weight.shape[0], name="input_ids", group="")
    hidden = _run_decoder(model, input_ids=tokens[None], tree=tree).last_hidden_state.squeeze(0)
    as_complex = is_sharded(model.lm_head)
    return model.lm_head(hidden, targets, as_complex=as_complex, inputs=tokens, lengths=tree.lengths, **options).real


def _logprobs(model: Any, input_ids: Tensor, mask: Tensor | None, position_ids: Any, options: dict[str, Any]) -> Tensor:
    """Compute `logprobs` as [B T-1], or with the entropies as [2 B T-1].

    A sequence's last token is only a target, so the decoder does not see it.
    """
    sequences = find_sequences(tuple(input_ids.shape), mask, position_ids)
    if max(sequences.lengths, default=0) > getattr(model, _MARK).spec.context:
        require_within(sequences.lengths, _current(model).spec)  # the config may have changed since then
    inputs = sequences.followed()
    places = to_torch(inputs.places, input_ids.device)
    tokens = input_ids.flatten().long()
    shared = None
    if getattr(model, _MARK).share_prefixes:
        shared = shared_batch(input_ids, sequences, reads_last=False)
    if shared is None:
        tree = PrefixTree.unshared(inputs.lengths)
        packed = _score_rows(model, tokens[places], tokens[places + 1], tree, options)
    else:
        row_tokens, targets = (to_torch(array, tokens.device) for array in (shared.tokens, shared.targets))
        by_target = _score_rows(model, row_tokens, targets, shared.tree, options | {"sharing": shared.sharing})
        by_token = spread(torch.atleast_2d(by_target).T, shared.target_of_tokens)
        packed = by_token.T.reshape(*by_target.shape[:-1], -1)
    padded = packed.new_zeros((*packed.shape[:-1], len(tokens))).index_copy(-1, places, packed)
    return padded.view(*packed.shape[:-1], *input_ids.shape)[..., :-1]


@torch.compiler.disable
def _causal_lm(
    model: Any,
    input_ids: Any = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    return_dict: bool | None = None,
    logprobs_with: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Stand in for the model's forward pass.

    `logprobs` comes through here too, with its options as `logprobs_with`, so that the model's wrappers see the call.
    """
    inputs = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        "inputs_embeds": inputs_embeds,
    }
    if not hasattr(model, _MARK):  # another library has wrapped this function, and kept it past `unpatch`
        kwargs |= {} if return_dict is None else {"return_dict": return_dict}
        return type(model).forward(model, **inputs, labels=labels, logits_to_keep=logits_to_keep, **kwargs)
    if logprobs_with is not None:
        _refuse_others(kwargs | {"inputs_embeds": inputs_embeds}, position_ids is not None)
        return hidden_from_casts(_logprobs(model, input_ids, attention_mask, position_ids, logprobs_with))
    loss_options = {name: kwargs.pop(name) for name in LOSS_OPTIONS if name in kwargs}
    decoded = _run_decoder(model, **inputs, **kwargs)
    spec = getattr(model, _MARK).spec
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    product = model.lm_head(decoded.last_hidden_state[:, kept]).float()
    logits = scaled_and_capped(product, spec.logit_scale, spec.logit_cap)
    loss = None
    if labels is not None:
        shape = tuple(decoded.last_hidden_state.shape[:2])
        predicts = predicting_places(find_sequences(shape, attention_mask, position_ids), shape)
        loss = causal_loss(model, logits, labels, predicts.to(logits.device)[:, kept], loss_options)
    output = CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=decoded.hidden_states)
    return output.to_tuple() if return_dict is False else output


def _set_multipliers(model: Any, value: float | None) -> None:
    """Set the factor by which Granite's layers scale their results, or with None restore it.

    The patch turns it off, because the engine's layers apply it to what their last projections read.
    """
    for layer in map(unwrapped, decoder_of(model).layers):
        if hasattr(layer, "residual_multiplier"):
            layer.residual_multiplier = value or model.config.residual_multiplier


def patch(
    model: Model, *, bits_version: int | None = None, share_prefixes: bool = False, max_model_len: int | None = None
) -> Model:
    """Make a causal LM of transformers compute with the engine's layers, in place, and return it.

    Its parameters keep their names and their identity. Call this before anything wraps the model. `bits_version`
    defaults to the newest. Raises `InputError` for a model that the engine does not compute, or cannot differentiate.

    It may be a model of PEFT with plain LoRA. Each call then applies the adapter that is active, as the engine does.

    With `share_prefixes`, consecutive sequences of a batch that begin alike compute their common blocks of 64 tokens
    once. That changes no result of a forward pass, but the order in which gradients are summed.

    `max_model_len` is the engine's: it limits the sequences, and chooses LongRoPE's angles, which `save_pretrained`
    then keeps. A model that is patched again keeps it and `bits_version`, unless they are given anew.

    If transformers has rounded a frozen `A_log` to 16 bits, it gets the checkpoint's fp32 values, as in the engine.
    """
    causal_lm = without_peft(model)
    is_first_patch = not hasattr(causal_lm, _MARK)
    patch_modules(model, bits_version=bits_version, share_prefixes=share_prefixes, max_model_len=max_model_len)
    if is_first_patch:
        restore_decay_rates(causal_lm, getattr(causal_lm, _MARK).spec)
    return model


def patch_modules(wrapper: Any, *, bits_version: int | None, share_prefixes: bool, max_model_len: int | None) -> None:
    """Patch a model, or the one inside PEFT's model, as `patch` does, but leave every parameter as it is."""
    if not isinstance(share_prefixes, bool):
        raise InputError(f"share_prefixes is {share_prefixes!r:.40}; use True or False")
    model = without_peft(wrapper)
    if bits_version is None and hasattr(model, _MARK):
        bits_version = getattr(model, _MARK).bits_version
    if max_model_len is None:
        max_model_len = max_model_len_of(model)
    spec = with_context(spec_of(model), max_model_len)
    state = Patch(spec, chosen_version(bits_version), share_prefixes, max_model_len, _describe(model))
    if "forward" in vars(model) and not hasattr(model, _MARK) and not is_patched(model):
        raise InputError("the model has a forward of another library; patch it before a trainer or accelerate gets it")
    require_modules(model)
    require_tensors(model, spec)
    for module, forward, module_spec in list(parts_of(model, spec)):
        module.forward = partial(forward, module, module_spec)
    unwrapped(decoder_of(model)).forward = partial(_decoder, model)
    vars(model).setdefault("forward", partial(_causal_lm, model))
    _set_multipliers(model, 1.0)
    setattr(model, _MARK, state)
    keep_angles(model, wrapper, spec)


def max_model_len_of(model: Any) -> int | None:
    """Return the `max_model_len` that a model of transformers was patched with, or None if it has none."""
    return getattr(model, _MARK).max_model_len if hasattr(model, _MARK) else None


def _patched_in(model: Any) -> Any:
    """Return the patched model that `model` is or wraps."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if _MARK in vars(module):
            return module
    raise InputError("the model is not patched; call samesum.integrations.transformers.patch(model) first")


def unpatch(model: Model) -> Model:
    """Undo `patch` in place, so that the model computes as transformers does again, and return it."""
    patched = _patched_in(model)
    for module in filter(is_patched, patched.modules()):
        del module.forward
    _set_multipliers(patched, None)
    forget_angles(patched)
    delattr(patched, _MARK)
    return model


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    entropy: bool = False,
) -> Any:
    """Return float32 [B T-1] for `input_ids` [B T]: the logprob of each next token.

    It is 0 where that token is padding, or starts a sequence. `model` is patched, or wraps a model that is.
    `position_ids` that go back to 0 mark packed sequences. Raises `InputError` for a sequence past the model's context.

    The other options are those of `Engine.score`. With `entropy` the result is a pair of the logprobs and the
    entropies, which have the same shape and zeros, and a gradient too.
    """
    _patched_in(model)
    without_peft(getattr(model, "module", model))  # refuses a method that works outside the patched model
    _require_ids(input_ids)
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    options = {
        "temperature": require_positive_number("the temperature", temperature),
        **checked_filters(top_k, top_p, min_p, repetition_penalty)._asdict(),
        "entropy": checked_entropy(entropy),
    }
    scores = model(**inputs, logprobs_with=options).real
    if entropy:
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in scores)
    return scores.clone(memory_format=torch.contiguous_format)
