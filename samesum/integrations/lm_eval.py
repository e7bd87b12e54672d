"""A model for lm-eval, registered as `samesum` when this module is imported.

python -m samesum.integrations.lm_eval --model samesum --model_args pretrained=./checkpoint,tp=2 --tasks wikitext
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import lm_eval.models  # noqa: F401  # it registers its own models only if the registry is empty
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from samesum.core.errors import InputError, require_positive, warn
from samesum.core.model.generation import effective_settings, is_known_setting, listed
from samesum.core.progress import showing_progress
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.conversations import checked_conversation
from samesum.core.text.prompts import Prompt
from samesum.core.text.templates import render
from samesum.engine import Engine, loaded_model
from samesum.work import work_to_continue, work_to_score

__all__ = ["SamesumLM"]

MAX_GEN_TOKS = 256  # lm-eval's default
_ADAPTER_OPTIONS = {"peft", "lora_local_path", "lora_modules"}  # HFLM's, vLLM's and the engine's


@register_model("samesum")
class SamesumLM(TemplateLM):
    """Runs lm-eval's requests on an `Engine`.

    `pretrained` is a model, a PEFT adapter or an `Engine`. Other keywords are the engine's options.

    `max_length`, `max_gen_toks`, `add_bos_token`, `prefix_token_id`, `think_end_token`, `enable_thinking` and
    `chat_template_args` mean what they do for `HFLM`. The batch sizes are accepted, and change no result.
    """

    def __init__(
        self,
        pretrained: str | Path | Engine,
        *,
        max_length: int | None = None,
        max_gen_toks: int = MAX_GEN_TOKS,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if options.get("device") == "cuda:0":  # what lm-eval's command line passes when it is given no device
            del options["device"]
        if options.pop("trust_remote_code", False):
            warn("trust_remote_code has no effect on the model: samesum runs no remote code")
        if names := options.keys() & _ADAPTER_OPTIONS:
            raise InputError(f"to evaluate an adapter, give its folder as pretrained, and drop {min(names)}")
        if isinstance(pretrained, Engine) and options:
            raise InputError(f"the engine is already made; give {min(options)} to it")
        if not isinstance(think_end_token, str | None):
            raise InputError(f"think_end_token is {think_end_token!r}; give its text")
        self.engine = pretrained if isinstance(pretrained, Engine) else Engine(pretrained, **options)
        self._model = model = loaded_model(self.engine)
        if model.adapters.names and model.adapters.default is None:
            warn("lm-eval runs the base model, and none of the loaded adapters; give an adapter's folder as pretrained")
        context = model.checkpoint.spec.context
        self.max_length = context if max_length is None else require_positive("max_length", max_length)
        if self.max_length > context:
            raise InputError(f"max_length is {max_length}; use at most the model's {context}")
        self.max_gen_toks = require_positive("max_gen_toks", max_gen_toks)
        self._text = model.tokenizer
        if add_bos_token is not None:
            self._text = self._text.with_options(add_bos_token=add_bos_token)
        self.tokenizer: Any = None if self._text.takes_bytes else self._text.loaded
        self._has_seed = "seed" in options or model.options.seed != 0
        self._add_bos_token = add_bos_token
        self._prefix = prefix_token_id
        self._think_end = think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_arguments = (chat_template_args or {}) | thinking

    def close(self) -> None:
        """Close the engine, also one that was passed in."""
        self.engine.close()

    @property
    def eot_token_id(self) -> int:
        return 0 if self.tokenizer is None else self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context: the one that was asked for, or else BOS, or else EOS."""
        for token in (self._prefix, getattr(self.tokenizer, "bos_token_id", None), self.eot_token_id):
            if token is not None:
                return token
        raise InputError(f"the tokenizer of {self._model.checkpoint.name} has no BOS or EOS; give prefix_token_id")

    @property
    def tokenizer_name(self) -> str:
        return str(self._model.options.model).replace("/", "__")

    def _text_of(self, token: int | None) -> str | None:
        return None if token is None else self._text.decode([token], skip_special_tokens=False)

    def _encode(self, string: str, first_token: str | None) -> list[int]:
        """Tokenize text. One that starts with `first_token`, as a chat template's may, gets no second one."""
        add_special_tokens = self._add_bos_token is not False and not has_bos_prefix(string, first_token)
        return self._text.encode(string, add_special_tokens=add_special_tokens)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self._text_of(self.prefix_token_id))
        return self._text.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render messages as `Engine.chat` does. As in `HFLM`, a template that refuses a system message gets none."""
        if not self._text.has_template:
            raise InputError(f"{self._model.checkpoint.name} has no chat template")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        conversation = checked_conversation(chat_history, ending | self._template_arguments)
        try:
            return render(conversation, self._text)
        except InputError:
            without_system = [message for message in conversation.messages if message["role"] != "system"]
            text = render(conversation.with_messages(without_system), self._text)
        self._model.warn_once("the chat template refuses these messages, so those of the system are left out")
        return text

    def _serve(self, prompts: list[Prompt], requests: list[Request], quiet: bool) -> list[Result]:
        with nullcontext() if quiet else showing_progress():
            results = self._model.serve(requests)
        if error := self._model.not_finite(prompts, results):
            raise InputError(error)
        return results

    def _truncated(self, tokens: list[int], room: int) -> list[int]:
        """Return the last `room` tokens, with one warning if any are dropped."""
        if len(tokens) > room:
            self._model.warn_once(f"some contexts lose their first tokens, to fit max_length {self.max_length}")
        return tokens[-room:]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's summed logprob, and whether greedy decoding would have given it."""
        prompts = []
        for index, (_key, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(
                    f"request {index}: the continuation has {len(continuation)} tokens; give 1 to {self.max_length}"
                )
            whole = (context or [self.prefix_token_id]) + continuation
            prompts.append(Prompt(f"request {index}", self._truncated(whole, self.max_length + 1)))
        whole_requests = work_to_score(self._model, prompts, last_is_free=True).requests
        continuation_requests = [
            replace(request, context=len(request.prompt) - len(continuation))
            for request, (_key, _context, continuation) in zip(whole_requests, requests, strict=True)
        ]
        results = self._serve(prompts, continuation_requests, disable_tqdm)
        answers = []
        for (key, _context, continuation), result in zip(requests, results, strict=True):
            answers.append((math.fsum(result.logprobs), result.best == continuation))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """Return each document's summed logprob, scored in windows of `max_length` tokens."""
        documents = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        windows: list[Any] = [(None, *make_disjoint_window(window)) for document in documents for window in document]
        scores = iter(self._loglikelihood_tokens(windows, disable_tqdm))
        totals = [math.fsum(next(scores)[0] for _ in document) for document in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args[:1], total)
        return totals

    def _sampling_params(self, gen_kwargs: dict[str, Any]) -> tuple[SamplingParams, list[str]]:
        """Translate a request's generation settings, and return them with the texts to stop at."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
        stops = handle_stop_sequences(list(filter(None, settings.pop("until"))), self._text_of(self.eot_token_id))
        sampling = settings.pop("do_sample")
        temperature = settings.pop("temperature", 1.0)
        params = SamplingParams(
            max_tokens=settings.pop("max_gen_toks"),
            temperature=temperature if sampling else 0.0,
            top_p=settings.pop("top_p", None) or 1.0,
            top_k=settings.pop("top_k", None) or 0,
            min_p=settings.pop("min_p", None) or 0.0,
            repetition_penalty=settings.pop("repetition_penalty", None) or 1.0,
            stop=list(filter(None, stops)),
            seed=settings.pop("seed", self._model.options.seed if self._has_seed else torch.initial_seed()),
        )
        assert params.max_tokens is not None
        if params.max_tokens >= self.max_length:
            raise InputError(f"max_gen_toks is {params.max_tokens}; use less than max_length, {self.max_length}")
        unknown = {name: value for name, value in settings.items() if not is_known_setting(name)}
        if left_out := effective_settings(settings, sampling=sampling) | unknown:
            self._model.warn_once(f"these generation settings of a request are not applied: {listed(left_out)}")
        return params, stops

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Continue each request's context, and return the new text up to its first stop text."""
        settings = [self._sampling_params(request.args[1]) for request in requests]
        all_params = [params for params, _ in settings]
        bos_token = getattr(self.tokenizer, "bos_token", None)
        prompts = []
        for index, (request, params) in enumerate(zip(requests, all_params, strict=True)):
            tokens = self._encode(request.args[0], bos_token) or [self.prefix_token_id]
            assert params.max_tokens is not None
            prompts.append(Prompt(f"request {index}", self._truncated(tokens, self.max_length - params.max_tokens)))
        work = work_to_continue(self._model, prompts, all_params)
        engine_requests = [replace(request, stops_as_transformers=True) for request in work.requests]
        results = self._serve(prompts, engine_requests, disable_tqdm)
        texts = []
        for request, (_, stops), result in zip(requests, settings, results, strict=True):
            text = self.engine.decode(result.tokens, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, stops, self._think_end))
            self.cache_hook.add_partial("generate_until", request.args[:2], texts[-1])
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    from samesum.exits import with_exit_status

    with_exit_status(cli_evaluate)
