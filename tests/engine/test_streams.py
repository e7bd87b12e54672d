"""Generations in pieces: by `stream`, and by the feeds of a serving loop."""

import asyncio
import os
import signal
from itertools import chain

import numpy as np
import pytest

from samesum import Engine, InputError, NotFiniteError, RankError, SamplingParams, serving_loop
from samesum.core.scheduling.steps import CacheSize
from samesum.core.text.prompts import as_prompts
from samesum.engine import loaded_model
from samesum.outputs import generation_of
from samesum.serving_loop import ServingLoop
from samesum.work import work_to_continue, work_to_score
from tests.checkpoints import save_small, save_tokenizer
from tests.test_docs import EXAMPLES

SAMPLED = {"max_tokens": 6, "temperature": 1.0, "seed": 3, "logprobs": 2, "ignore_eos": True}
TEMPLATE = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}{{ 'the' * add_generation_prompt }}"
ENDLESS = SAMPLED | {"max_tokens": 4000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fields = {"num_hidden_layers": 1, "vocab_size": 100, "max_position_embeddings": 4096}
    return save_tokenizer(save_small(tmp_path_factory.mktemp("model"), **fields), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def engine(folder, device, borrowed_ranks):
    with Engine(folder, device=device, dp=2) as engine:
        yield engine


def assert_joins(pieces, generation):
    assert [piece.generation for piece in pieces] == [None] * (len(pieces) - 1) + [generation]
    assert "".join(piece.text for piece in pieces) == generation.text
    for name in ("token_ids", "logprobs", "top_logprobs"):
        assert list(chain.from_iterable(getattr(piece, name) for piece in pieces)) == getattr(generation, name)


def assert_begins(engine, aborted):
    [whole] = engine.generate([aborted.prompt_token_ids], **SAMPLED | {"max_tokens": len(aborted.token_ids)})
    assert aborted.finish_reason == "abort"
    assert (aborted.token_ids, aborted.logprobs, aborted.text) == (whole.token_ids, whole.logprobs, whole.text)


def requests_for(engine, prompt, settings):
    return work_to_continue(loaded_model(engine), as_prompts([prompt]), [SamplingParams(**settings)]).requests


def test_a_stream_gives_each_token_as_it_comes_and_joins_to_the_generation(engine):
    samples = engine.generate("the cat", n=2, **SAMPLED)
    pieces = list(engine.stream("the cat", n=2, **SAMPLED))
    assert [len(piece.token_ids) for piece in pieces] == [1] * 12
    for index, sample in enumerate(samples):
        assert_joins([piece for piece in pieces if piece.index == index], sample)
    stop = samples[0].text[2:-1]
    [stopped] = engine.generate("the cat", stop=stop, **SAMPLED)
    assert stopped.stop_reason == stop
    assert_joins(list(engine.stream("the cat", stop=stop, **SAMPLED)), stopped)


def test_closing_a_stream_aborts_and_bad_input_is_refused_at_once(engine):
    backlog = loaded_model(engine).backend.backlog
    stream = engine.stream("the cat", **ENDLESS)
    next(stream)
    assert backlog.unfinished_count == 1
    stream.close()
    engine.stream("never started")
    assert backlog.unfinished_count == 0
    with pytest.raises(InputError, match="max_tokens"):
        engine.stream("the cat", max_tokens=-1)


def test_abort_gives_back_what_was_generated(engine):
    slow = engine.submit([5, 6], **ENDLESS)
    list(engine.stream([7], max_tokens=4, ignore_eos=True))  # every replica runs these steps
    [unstarted] = engine.abort(engine.submit([8]))
    assert (unstarted.token_ids, unstarted.text, unstarted.finish_reason) == ([], "", "abort")
    [aborted] = engine.abort(slow)
    assert_begins(engine, aborted)
    assert engine.abort(slow) == []


def test_feeds_get_the_results_of_generate_through_a_pause_and_an_empty_cache(engine):
    model = loaded_model(engine)
    prompts = [[token] * token for token in range(1, 5)]
    expected = engine.generate(prompts, **SAMPLED)

    async def read(loop, prompt):
        with loop.open(requests_for(engine, prompt, SAMPLED)) as feed:
            return [piece async for piece in feed]

    async def main(loop):
        with loop.open(requests_for(engine, [9], ENDLESS)) as endless:
            readers = asyncio.gather(*(read(loop, prompt) for prompt in prompts))
            await anext(aiter(endless))
            await asyncio.to_thread(loop.pause)
            assert loop.occupancy.running and loop.occupancy.pages_in_use
            steps = engine.stats.steps
            await asyncio.to_thread(engine.reset_prefix_cache)
            await asyncio.sleep(0.05)
            assert engine.stats.steps == steps
            loop.resume()
            for pieces, generation in zip(await readers, expected, strict=True):
                assert_joins(pieces, generation)
            with loop.open(work_to_score(model, as_prompts([[1], [1, 2]])).requests, streamed=False) as scores:
                assert [len(result.logprobs) for result in await scores.results()] == [0, 1]
        while loop.occupancy.pages_in_use:
            await asyncio.sleep(0.01)

    with ServingLoop(model) as loop:
        asyncio.run(asyncio.wait_for(main(loop), 60))
    assert not model.backend.backlog.has_work


def test_aborted_feeds_get_their_tokens_whether_streamed_or_not(engine):
    model = loaded_model(engine)

    async def main(loop):
        requests = requests_for(engine, [9], ENDLESS)
        with loop.open(requests * 2, streamed=False) as whole, loop.open(requests) as streamed:
            pieces = []
            async for piece in streamed:
                pieces.append(piece)
                loop.abort_all()
            return pieces, [generation_of(model, requests[0], result) for result in await whole.results()]

    with ServingLoop(model) as loop:
        pieces, generations = asyncio.run(asyncio.wait_for(main(loop), 60))
    assert_joins(pieces, pieces[-1].generation)
    assert_begins(engine, pieces[-1].generation)
    assert_begins(engine, max(generations, key=lambda generation: len(generation.token_ids)))


def test_logprobs_that_are_not_finite_end_a_stream(folder, device, borrowed_ranks):
    with Engine(folder, device=device) as broken:
        broken.load_weights({"model.norm.weight": np.full(72, np.nan)})
        with pytest.raises(NotFiniteError):
            next(broken.stream("the cat"))


@pytest.mark.large
def test_a_dead_rank_fails_the_feeds_and_shows_even_when_idle(folder, monkeypatch):
    monkeypatch.setattr(serving_loop, "PING_SECONDS", 0.01)

    async def main(engine, loop):
        def kill_rank():
            with loaded_model(engine).exclusively():
                [pid] = loaded_model(engine).backend.by_rank(lambda _: os.getpid(), CacheSize(0, 0))
                os.kill(pid, signal.SIGKILL)

        with loop.open(requests_for(engine, [9], ENDLESS)) as feed, pytest.raises(RankError, match="died"):
            await anext(aiter(feed))
            kill_rank()
            await feed.results()
        assert isinstance(loop.failure, RankError)
        with loop.open(requests_for(engine, [9], SAMPLED)) as feed:
            await feed.results()
        await asyncio.to_thread(loop.pause)
        assert loop.failure is None
        kill_rank()
        while not loop.failure:
            await asyncio.sleep(0.01)

    with Engine(folder, device="cpu") as engine, ServingLoop(loaded_model(engine)) as loop:
        asyncio.run(asyncio.wait_for(main(engine, loop), 100))


def test_the_manuals_rollout_is_one_sequence_with_the_logprobs_of_every_turn(engine):
    names = {}
    exec(next(example for example in EXAMPLES["engine.md"] if "def rollouts" in example), names)
    [turns] = names["rollouts"](engine, ["the cat"], lambda _: [{"role": "user", "content": "sat"}], **SAMPLED)
    [score] = engine.score([turns[-1].prompt_token_ids + turns[-1].token_ids])
    assert len(turns) == 4
    for turn in turns:
        assert score.logprobs[len(turn.prompt_token_ids) - 1 :][:6] == turn.logprobs


@pytest.mark.parametrize("settings", [{"frequency_penalty": 2.0, "min_tokens": 5}, {"regex": "the (cat|sat) on the"}])
def test_a_request_that_is_computed_again_keeps_its_penalties_and_its_grammar(engine, settings):
    if "regex" in settings:
        pytest.importorskip("llguidance")
    settings = SAMPLED | {"ignore_eos": False} | settings
    pieces = []
    for piece in engine.stream("the cat", **settings):
        pieces.append(piece)
        engine.reset_prefix_cache()
    assert len(pieces) > 2
    assert_joins(pieces, engine.generate("the cat", **settings)[0])
