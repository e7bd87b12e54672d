"""A saved run resumes with its bits and options, and a damaged one is refused."""

import datetime
import json

import pytest

from samesum import Engine, InputError, Trainer
from samesum.core.training import saved
from samesum.engine import loaded_model
from tests.checkpoints import (
    save_small,
    save_tokenizer,
)
from tests.training.runs import as_first_saved, assert_same_states, contents, short, states


@pytest.mark.parametrize("name", ["dense", pytest.param("others", marks=pytest.mark.slow)])
def test_a_run_resumed_on_other_layouts_equals_one_that_never_stopped(name, small, device, tmp_path):
    options = small(name, device) | {"pack_tokens": 27, "betas": (0.8, 0.95), "seed": 3}
    with Trainer(**options) as whole, Trainer(**options, tp=4, dp=2) as first:
        steps = [whole.step(*short(seed)) for seed in range(3)]
        whole.save(tmp_path / "whole")
        first.step(*short(0))
        first.save(tmp_path / "run")
        sample = whole.generate([[1, 2]], temperature=1, max_tokens=4)
    for seed, layout in ((1, {"tp": 3, "recompute": True}), (2, {"dp": 3, "recompute": False})):
        with Trainer.resume(tmp_path / "run", device=device, **layout) as resumed:
            assert resumed.steps == seed and resumed.step(*short(seed)) == steps[seed]
            resumed.save(tmp_path / "run")
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")
    with Engine(tmp_path / "run", device=device, seed=3) as engine:
        assert engine.generate([[1, 2]], temperature=1, max_tokens=4) == sample


def test_a_damaged_or_later_run_is_refused_by_name(saved_trainer, tmp_path):
    for file, change, message in (
        (
            "training.json",
            lambda x: x.replace(b'"format": 1', b'"format": 4'),
            "has format 4, and this samesum reads up to 3",
        ),
        ("training.json", lambda x: x.replace(b'"steps": 1', b'"steps": 7'), "damaged: training.json does not match"),
        ("training.json", lambda x: x[:-9], "damaged: .* not valid JSON"),
        ("model.safetensors", lambda x: x[:-1], "damaged: model.safetensors does not match its checksum"),
        ("optimizer/masters.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1]), "damaged: masters.safetensors"),
        ("optimizer/second_moments.safetensors", None, "damaged: cannot read second_moments.safetensors"),
        ("training.json", None, "has no training.json, so it is no saved run"),
    ):
        whole = (path := tmp_path / "run" / file).read_bytes()
        path.write_bytes(change(whole)) if change else path.unlink()
        with pytest.raises(InputError, match=message):
            Trainer.resume(tmp_path / "run")
        path.write_bytes(whole)


def test_an_edited_config_is_named(saved_trainer, tmp_path):
    (tmp_path / "run" / "config.json").write_text('{"model_type": "dense", "rope_theta": 5}')
    with pytest.warns(UserWarning, match="config.json has changed since the save"):
        Trainer.resume(tmp_path / "run")


def test_format_1_and_the_bits_of_a_step_stay_as_they_are(small, tmp_path):
    with Trainer(**small("dense"), date="2025-01-31") as trainer:
        trainer.step([list(range(40)), [7, 7, 9]], [[1.0] * 39, [0.0, -2.0]])
        trainer.save(tmp_path / "run")
    fields = json.loads((tmp_path / "run" / "training.json").read_text())
    del fields["samesum"], fields["crc32"]["training.json"], fields["crc32"]["config.json"]
    assert fields == {
        "format": 1,
        "recipe": {
            "lr": 0.01,
            "betas": [0.9, 0.999],
            "eps": 1e-08,
            "weight_decay": 0.1,
            "max_grad_norm": 1.0,
            "pack_tokens": 160,
        },
        "progress": {"steps": 1, "powers": [0.9, 0.999]},
        "options": {"dtype": "bfloat16", "invariance": "full", "bits_version": 2, "seed": 0, "date": "2025-01-31"},
        "takes_bytes": False,
        "notes": {},
        "history": "29c77850",
        "sample_counts": {},
        "arithmetic": "exact",
        "crc32": {
            "digests.jsonl": 587149647,
            "model.safetensors": 3969920498,
            "optimizer/first_moments.safetensors": 3513056083,
            "optimizer/masters.safetensors": 265873759,
            "optimizer/second_moments.safetensors": 289341173,
        },
    }


def test_a_run_with_only_the_first_releases_fields_resumes_and_saves_in_place(saved_trainer, tmp_path):
    as_first_saved(tmp_path / "run")
    with Trainer.resume(tmp_path / "run") as resumed:
        resumed.step(*short(1))
        assert_same_states(states(resumed), states(saved_trainer))
        resumed.save(tmp_path / "run")


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_resume_in_another_dtype_samples_from_the_weights_that_it_trains(backend, saved_trainer, tmp_path):
    sequences, weights = short(1)
    with Trainer.resume(tmp_path / "run", dtype="float32", backend=backend) as resumed:
        scores = resumed.score(sequences[:1])
        assert resumed.step(sequences[:1], weights[:1]).logprobs == [scores[0].logprobs]


def test_outside_full_mode_a_resume_keeps_the_layout_and_refuses_another(small, tmp_path):
    with Trainer(**small("dense"), invariance="batch", tp=2, recompute=True, max_model_len=99) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        expected = trainer.step(*short(1))
    for layout in ({"tp": 3}, {"tensor_parallel_size": 1}, {"dp": 2}):
        with pytest.raises(InputError, match="has --tp 2 --dp 1, and with --invariance batch the layout decides"):
            Trainer.resume(tmp_path / "run", **layout)
    assert Trainer.resume(tmp_path / "run", invariance="full", tp=3).steps == 1
    with Trainer.resume(tmp_path / "run") as resumed:
        assert resumed.step(*short(1)) == expected
        resumed.save(tmp_path / "again")
    assert saved.read_manifest(tmp_path / "again").options.items() >= {("recompute", True), ("max_model_len", 99)}
    with pytest.warns(UserWarning, match="has the arithmetic exact, and goes on with hopper"):
        Trainer.resume(tmp_path / "run", invariance="full", backend="jax", arithmetic="hopper")


def test_a_resume_keeps_the_templates_date_unless_it_is_given_another(tmp_path):
    model = save_tokenizer(save_small(tmp_path / "model"), chat_template="{{ strftime_now('%Y') }}")

    def year_of(trainer):
        return loaded_model(trainer).tokenizer.apply_template([{"role": "user", "content": ""}])

    assert year_of(Trainer(model, device="cpu")) == str(datetime.date.today().year)
    with Trainer(model, device="cpu", backend="jax", date=datetime.date(1999, 12, 31)) as trainer:
        trainer.save(tmp_path / "run")
    assert year_of(Trainer.resume(tmp_path / "run")) == "1999"
    assert year_of(Trainer.resume(tmp_path / "run", date="2001-02-03")) == "2001"
    with pytest.raises(InputError, match="--date is '3/2/2001'"):
        Trainer.resume(tmp_path / "run", date="3/2/2001")
