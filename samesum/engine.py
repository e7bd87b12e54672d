"""A model that stays loaded, for scripts."""

import datetime
import difflib
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from samesum.core.errors import InputError, NotFiniteError
from samesum.core.numerics.orders import Order
from samesum.core.progress import showing_progress
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.filters import checked_filters
from samesum.core.settings.sampling_params import (
    RAW,
    SETTINGS,
    AdapterChoice,
    SamplingParams,
    params_for,
    require_settings,
)
from samesum.core.text.conversations import as_conversation, template_from_file, template_options
from samesum.core.text.next_turn import tokens_after_answer
from samesum.core.text.prompts import Prompt, as_conversations, as_prompts, placed_prompts
from samesum.core.text.replies import parse_reply
from samesum.core.text.token_lists import as_tokens, require_in_vocabulary
from samesum.loaded import LoadedModel, is_finite, recomputes
from samesum.options import Options
from samesum.outputs import Generation, Score, Stats, generation_of, score_of, stats_of
from samesum.pieces import Piece, stream_pieces
from samesum.submissions import Submissions
from samesum.work import Work, work_to_continue, work_to_score

if TYPE_CHECKING:
    import numpy as np
    import torch

Prompts = str | Mapping[str, Any] | Iterable[str | Sequence[int] | Mapping[str, Any] | Prompt]
Output = TypeVar("Output")
_OTHER_NAMES = {"learning_rate": "lr", "gradient_checkpointing": "recompute"}  # transformers', for a hint
_VLLM_NAMES = {"tensor_parallel_size": "tp", "data_parallel_size": "dp"}


class Engine:
    """Keeps a model loaded on its ranks, and scores or continues prompts with it.

    The keywords are the command line's flags, as in `Engine(model, tp=4, enable_dbo=True)`. vLLM's names for `tp` and
    `dp` work too. An unknown keyword or a bad value raises InputError.

    A prompt is a text, a list of tokens, or a mapping like a line of a prompt file. The first call starts the ranks and
    loads the model. `close`, or the end of a `with` block, ends them. Threads may share an engine, and take turns.

    If `model` is a PEFT adapter, the engine runs its base model, with that adapter as the default.
    """

    def __init__(
        self,
        model: str | Path = Options.model,
        *,
        revision: str | None = Options.revision,
        layers: int | None = Options.layers,
        load_format: str = Options.load_format,
        dtype: "str | torch.dtype | np.dtype" = Options.dtype,
        quantization: str | None = Options.quantization,
        calibration_prompts: str | Path | Prompts | None = Options.calibration_prompts,
        max_model_len: int | None = Options.max_model_len,
        seed: int = Options.seed,
        date: str | datetime.date | None = Options.date,
        backend: str = Options.backend,
        device: str | None = Options.device,
        arithmetic: str | None = Options.arithmetic,
        tp: int = Options.tp,
        dp: int = Options.dp,
        enable_expert_parallel: bool = Options.enable_expert_parallel,
        transport: str | None = Options.transport,
        timeout: float = Options.timeout,
        launcher: str | None = Options.launcher,
        invariance: str = Options.invariance,
        bits_version: int | None = Options.bits_version,
        order: str | Order | None = Options.order,
        size_limit: int | None = Options.size_limit,
        order_above: str | None = Options.order_above,
        comm_sms: int | None = Options.comm_sms,
        one_round_bytes: int | None = Options.one_round_bytes,
        two_round_bytes: int | None = Options.two_round_bytes,
        enable_sp: bool | None = Options.enable_sp,
        sp_min_token_num: int | None = Options.sp_min_token_num,
        fuse_gemm_comms: bool | None = Options.fuse_gemm_comms,
        fuse_allreduce_rms: bool | None = Options.fuse_allreduce_rms,
        fusion_max_token_num: int | None = Options.fusion_max_token_num,
        thresholds: str | Path | None = Options.thresholds,
        prefer: str = Options.prefer,
        fused_ops: str = Options.fused_ops,
        enforce_eager: bool = Options.enforce_eager,
        cudagraph_capture_sizes: Sequence[int | str] | None = Options.cudagraph_capture_sizes,
        enable_dbo: bool = Options.enable_dbo,
        dbo_decode_token_threshold: int = Options.dbo_decode_token_threshold,
        dbo_prefill_token_threshold: int = Options.dbo_prefill_token_threshold,
        max_num_batched_tokens: int = Options.max_num_batched_tokens,
        max_num_seqs: int = Options.max_num_seqs,
        kv_cache_tokens: int | None = Options.kv_cache_tokens,
        gpu_memory_utilization: float = Options.gpu_memory_utilization,
        enable_prefix_caching: bool | None = Options.enable_prefix_caching,
        lora_modules: Mapping[str, Any] | Sequence[str] | None = Options.lora_modules,
        max_loras: int = Options.max_loras,
        max_lora_rank: int | None = Options.max_lora_rank,
        **others: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "others")}
        options |= {_VLLM_NAMES.get(name, name): value for name, value in others.items()}
        if unknown := options.keys() - {option.name for option in fields(Options)}:
            raise InputError(self._unknown_option(min(unknown)))
        self._model = self._new_model(Options(**options))
        self._submissions = Submissions(self._model)

    def _new_model(self, options: Options) -> LoadedModel:
        """Open the model. A trainer overrides this, to make room for the adapter that it learns."""
        return LoadedModel(options)

    @classmethod
    def _unknown_option(cls, name: str) -> str:
        """Return the error for an option that this class lacks, with the closest one that it has."""
        if name in ("enable_lora", "lora", "peft_config"):
            return f"{cls.__name__} has no option {name}; give an adapter as the model, or to load_adapter"
        parameters = [*inspect.signature(cls).parameters.values(), *inspect.signature(Engine).parameters.values()]
        known = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        closest = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, n=1, cutoff=0.75)
        remedy = f"did you mean {closest[0]}?" if closest else f"`help(samesum.{cls.__name__})` lists them"
        return f"{cls.__name__} has no option {name}; {remedy}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the ranks. A later call starts them again, and no submitted request is lost."""
        self._model.close()

    @property
    def stats(self) -> Stats:
        """Return the counts of what has run since the engine was made."""
        return stats_of(self._model)

    @property
    def tokenizer(self) -> Any:
        """Return transformers' own tokenizer, which the engine uses too, or None if the model has none."""
        tokenizer = self._model.tokenizer
        return tokenizer.loaded if tokenizer.exists else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenize text as `generate` does a prompt, without checking the context limit.

        For text that continues other tokens, pass `add_special_tokens=False`, which leaves out the tokenizer's BOS.
        """
        if not isinstance(text, str):
            raise InputError(f"the text is a {type(text).__name__}; give one string")
        return self._model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Return the text of a list or an array of tokens, as transformers' `decode` does.

        It raises InputError for a token outside the vocabulary, and for a checkpoint with no tokenizer.
        """
        tokens = as_tokens("token_ids", token_ids)
        require_in_vocabulary("token_ids", tokens, self._model.checkpoint.spec)
        tokenizer = self._model.tokenizer
        text = tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        return tokenizer.detokenizer.decode(tokens) if text is None else text

    def _serve(self, work: Work, make_output: Callable[[Request, Result], Output], use_tqdm: bool) -> list[Output]:
        """Run the requests of one call, and turn each result into what the caller gets."""
        try:
            with showing_progress(as_bar=True) if use_tqdm else nullcontext():
                results = self._model.serve(work.requests)
        except BaseException:
            self._model.sample_counts.take_back(work.counted)  # so the same call again gets the same samples
            raise
        pairs = list(zip(work.requests, results, strict=True))
        if error := self._model.not_finite(work.prompts, results):
            outputs = [make_output(request, result) if is_finite(result) else None for request, result in pairs]
            raise NotFiniteError(error, outputs)
        return [make_output(request, result) for request, result in pairs]

    def score(
        self,
        prompts: Prompts,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        logprobs: int | None = None,
        entropy: bool = False,
        adapter: AdapterChoice | Sequence[AdapterChoice] = None,
        use_tqdm: bool = False,
    ) -> list[Score]:
        """Return a `Score` for each prompt, with the logprob of each of its tokens after the first.

        The logits are divided by `temperature`. With `top_k`, `top_p`, `min_p` or `repetition_penalty`, a token gets
        the processed logprob that `generate` would have drawn it with, and stays in even if they would drop it.
        `logprobs` asks for so many of the likeliest tokens in each place. `entropy` asks for the entropy there, at the
        temperature and without those four.

        `use_tqdm` shows a progress bar. A bad prompt raises InputError. If some logprobs are not finite it raises
        NotFiniteError, whose `results` has the other prompts' scores.

        `adapter` means what it does in `SamplingParams`, and is one for all prompts or one for each. Prompts that begin
        with the same blocks of 64 tokens compute them once, unless prefix caching is off.
        """
        work = work_to_score(
            self._model,
            as_prompts(prompts),
            temperature=temperature,
            filters=checked_filters(top_k, top_p, min_p, repetition_penalty),
            logprobs=logprobs,
            entropy=entropy,
            adapter=adapter,
        )
        return self._serve(work, partial(score_of, self._model), use_tqdm)

    def generate(
        self,
        prompts: Prompts,
        *,
        max_tokens: int | None = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        ignore_eos: bool = False,
        n: int = 1,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        logprobs: int | None = None,
        logprobs_mode: str = RAW,
        adapter: AdapterChoice | Sequence[AdapterChoice] = None,
        min_tokens: int = 0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        allowed_token_ids: Sequence[int] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = False,
    ) -> list[Generation]:
        """Continue each prompt, greedily at temperature 0, and return its `n` results, in the order of the prompts.

        `seed`, `adapter` and `params` are one for all prompts or one for each. `params` takes the place of the other
        keywords.

        A sample depends on its seed, its prompt and the number of copies of that prompt before it. A prompt's `n`
        results are those of `n` copies. With a `seed`, copies are counted within the call, so it repeats its samples.
        With none it takes the engine's, and counts on from earlier calls: two calls give what `n=2` gives.

        The other keywords are the fields of `SamplingParams`. `use_tqdm` and the errors are those of `score`.
        """
        keywords = {name: value for name, value in locals().items() if name in SETTINGS}
        prompt_list = as_prompts(prompts)
        work = work_to_continue(self._model, prompt_list, params_for(len(prompt_list), params, keywords))
        return self._serve(work, partial(generation_of, self._model), use_tqdm)

    def chat(
        self,
        conversations: Sequence[Mapping[str, Any]] | Iterable[Sequence[Mapping[str, Any]]],
        *,
        chat_template: str | Path | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> list[Generation]:
        """Answer one list of messages or several, through the model's chat template. Other keywords are `generate`'s.

        `chat_template` is another template: its text, its file, or the name of one that the model has. A template that
        would drop the `tools`, a tool call or a tool's reply raises InputError.
        """
        require_settings(keywords.keys() - {"params", "use_tqdm"})
        options = {
            "chat_template": chat_template,
            "continue_final_message": continue_final_message,
            **template_options({"tools": tools, "chat_template_kwargs": chat_template_kwargs}),
        }
        options["chat_template"] = template_from_file(options["chat_template"])
        options.setdefault("add_generation_prompt", add_generation_prompt and not options["continue_final_message"])
        return self.generate(as_conversations(conversations, options), **keywords)

    def parse(
        self, generation: Generation, *, tools: Sequence[Mapping[str, Any]] | None = None, format: str | None = None
    ) -> dict[str, Any]:
        """Return a generation as the assistant's message: its `content`, and any `reasoning_content` and `tool_calls`.

        A call is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`. One that cannot be read stays
        in the content. The schemas in `tools` give the types of arguments that a format writes with no quotes.

        `format` takes the names of vLLM's tool parsers, and by default is found from the tokenizer. An unknown one
        raises InputError, and so do `tools` if none is found.
        """
        _require_generation(generation)
        prompt = generation.prompt_token_ids
        text = self.decode(generation.token_ids) if generation.text is None else generation.text
        return parse_reply(self._model.tokenizer, prompt, generation.token_ids, text, tools=tools, format=format)

    def extend(
        self,
        generation: Generation,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template: str | Path | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return the next turn's prompt: a generation's prompt and tokens as they are, and then these messages.

        Nothing that was sampled is tokenized again or cut, so the last prompt of a conversation holds all its turns.
        An answer that has not ended its turn, as one cut by `max_tokens`, gets the template's end first. The prompt
        ends with the start of the next answer. The keywords and the errors are those of `chat`.
        """
        calls = self.parse(generation).get("tool_calls", [])
        options = {
            "chat_template": chat_template,
            **template_options({"tools": tools, "chat_template_kwargs": chat_template_kwargs}),
        }
        options["chat_template"] = template_from_file(options["chat_template"])
        checkpoint = self._model.checkpoint
        following = tokens_after_answer(
            as_conversation("messages", messages, options),
            self._model.tokenizer,
            last_token=generation.token_ids[-1] if generation.token_ids else None,
            called_names=[call["function"]["name"] for call in calls],
            end_tokens=checkpoint.generation.end_tokens,
            context=checkpoint.spec.context,
        )
        return [*generation.prompt_token_ids, *generation.token_ids, *following]

    def stream(
        self, prompt: str | Sequence[int] | Mapping[str, Any], *, params: SamplingParams | None = None, **keywords: Any
    ) -> Generator[Piece, None, None]:
        """Continue one prompt, and yield its new tokens, logprobs and text as they come.

        The keywords are those of `generate`. The pieces join to exactly its result, which the last piece holds as
        `generation`. With `n`, a piece's `index` says which sample it belongs to. Closing the iterator aborts.
        """
        work = work_to_continue(self._model, placed_prompts([("the prompt", prompt)]), params_for(1, params, keywords))
        return stream_pieces(self._model, work.requests)

    def submit(
        self, prompt: str | Sequence[int] | Mapping[str, Any], *, params: SamplingParams | None = None, **keywords: Any
    ) -> int:
        """Queue one prompt, and return the id that `finished` will yield with its result.

        The keywords and the result are those of `generate` for this prompt alone. Any thread may call it.
        """
        work = work_to_continue(self._model, placed_prompts([("the prompt", prompt)]), params_for(1, params, keywords))
        return self._submissions.submit(work.requests)

    def finished(self) -> Iterator[tuple[int, Generation]]:
        """Run what was submitted, and yield each id with its result as it ends, until none is left.

        With `n`, an id is yielded n times. More may be submitted meanwhile. A loop that is left loses nothing: call
        this again. A result whose logprobs are not finite raises NotFiniteError.
        """
        return self._submissions.finished()

    def abort(self, id: int) -> list[Generation]:
        """Drop a submitted request, and return what it has generated: one result for each of its `n` samples.

        An unfinished one has the `finish_reason` "abort". Those that `finished` has already yielded are left out. An
        unknown id raises InputError.
        """
        return self._submissions.abort(id)

    def reset_prefix_cache(self) -> None:
        """Forget the cached prefixes, so that later prompts are computed from their first token."""
        self._model.reset_prefix_cache()

    @property
    def weight_version(self) -> int:
        """Return the number of changes of the weights so far: `load_weights`, steps, and adapters that were replaced.

        A resumed trainer counts on from its `steps`.
        """
        return self._model.weight_version

    def load_weights(
        self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]], *, in_flight: str | None = None
    ) -> None:
        """Replace some or all tensors, by transformers' names, with torch, JAX or NumPy arrays.

        It takes a mapping, or pairs as `named_parameters()` gives them. A DTensor is gathered, so every process of its
        mesh must make this call. No graph is captured again. Under FP8 the weights are quantised, and static activation
        scales stay. If a tensor is refused, none is replaced.

        It raises InputError while a request is unfinished, unless `in_flight` is "recompute". Then such requests keep
        their tokens, compute them again under the new weights, and go on. Their `weight_versions` say where.
        """
        self._model.load_weights(state_dict, in_flight)

    @property
    def adapters(self) -> list[str]:
        """Return the names of the loaded adapters."""
        return self._model.adapters.names

    def load_adapter(
        self, name: str, source: Any, *, lora: Any = None, revision: str | None = None, in_flight: str | None = None
    ) -> None:
        """Load a LoRA adapter, for requests that give `adapter=name`. It replaces any adapter of that name.

        Any number of adapters may be loaded: they stay in the host's memory, and take turns in the `max_loras` slots of
        the ranks.

        Args:
            name: What requests will call it.
            source: A folder that PEFT or a trainer saved, a name on the hub, a model of PEFT, or a state dict with
                the `lora_A` and `lora_B` tensors of one adapter. The values are copied.
            lora: The ranks and alphas of a state dict, as a `LoRA` or PEFT's `LoraConfig`. A trainer's state dict
                brings its own, and one that replaces an adapter may keep those of the old one.
            revision: A branch, tag or commit on the hub.
            in_flight: With "recompute", unfinished requests for this name go on with the new values, as in
                `load_weights`. By default they keep the values that they had.

        Raises:
            InputError: The adapter does not fit the model or `max_lora_rank`, is not finite in the model's dtype, or
                needs something that we do not apply, such as DoRA. Nothing has changed then.
        """
        switches_requests = recomputes(in_flight)
        adapter = self._model.adapters.load(name, source, lora=lora, revision=revision)
        if switches_requests:
            self._model.switch_requests_to(adapter)

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that were submitted with it still finish. An unknown name raises InputError."""
        self._model.adapters.unload(name)


def _require_generation(generation: object) -> None:
    if not isinstance(generation, Generation):
        raise InputError(f"the generation is a {type(generation).__name__}; give one result of generate or chat")


def loaded_model(engine: Engine) -> LoadedModel:
    """Return the model behind an engine, for the package's own integrations."""
    return engine._model
