"""Calls with no seed get new samples, and a rerun repeats them all."""

import pytest

from samesum import Engine, InputError, SamplingParams, Trainer
from samesum.engine import loaded_model

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
OPTIONS = {"layers": 1, "device": "cpu", "seed": 3}
SAMPLED = {"temperature": 1, "max_tokens": 3}


def samples(engine, prompts=("sum",), **settings):
    return [tuple(generation.token_ids) for generation in engine.generate(prompts, **SAMPLED | settings)]


def test_calls_with_no_seed_give_what_one_call_with_as_many_copies_gives():
    with Engine("tiny", **OPTIONS) as engine:
        expected = samples(engine, n=6, seed=3)
        assert len(set(expected)) == 6 and samples(engine, n=6, seed=3) == expected
        drawn = samples(engine, n=2)
        samples(engine, temperature=0)
        drawn += samples(engine, ["other", "sum"])[1:]
        with pytest.raises(InputError, match="is empty"):
            samples(engine, ["sum", ""])
        ids = [engine.submit("sum", **SAMPLED), engine.submit("sum", params=SamplingParams(**SAMPLED))]
        by_id = dict(engine.finished())
        engine.close()
        assert drawn + [tuple(by_id[id].token_ids) for id in ids] + samples(engine) == expected


def test_a_call_that_is_interrupted_gives_its_samples_back(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with Engine("tiny", **OPTIONS) as engine:
        first = samples(engine)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loaded_model(engine).backend, "serve", interrupt)
            samples(engine, n=3)
        assert first + samples(engine) == samples(engine, n=2, seed=3)


def test_an_rl_loop_keeps_exploring_also_across_a_save(tmp_path):
    def rounds(trainer, count):
        rollouts = []
        for _ in range(count):
            rollouts += samples(trainer, n=4)
            trainer.step([[115, 117, 109, *rollouts[-1]]], [[0, 0, 1, 1, 1]])
        return rollouts

    with Trainer("tiny", **OPTIONS) as trainer:
        early = rounds(trainer, 2)
        trainer.save(tmp_path / "run")
        late = rounds(trainer, 2)
    assert len(set(early + late)) == 16
    with Trainer.resume(tmp_path / "run", device="cpu") as resumed:
        assert rounds(resumed, 2) == late


def test_too_many_samples_are_refused_before_any_is_made():
    with pytest.raises(InputError, match="32,768,000 samples are more than the limit of 4,194,304"):
        Engine("tiny", **OPTIONS).generate([[1]] * 2000, n=16384, temperature=1)
