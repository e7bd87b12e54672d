import datetime
import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from samesum import Engine, InputError, RankError, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.training import saved
from samesum.core.training.folder import LOCK, MANIFEST, FolderBusyError, sole_writer, write_save
from samesum.engine import loaded_model
from tests.checkpoints import (
    GLM,
    GRANITE,
    MINISTRAL,
    QWEN2_MOE,
    SMOLLM3,
    logprobs_in,
    multimodal_gemma,
    multimodal_mistral,
    random_model,
    save_small,
    save_tokenizer,
)
from tests.training.runs import as_first_saved, assert_same_states, short, states


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def trainer(small, tmp_path):
    """It has saved its first step to `run`, beside a file of its user's, and made a second."""
    with Trainer(**small("dense")) as own:
        own.step(*short(0))
        own.save(tmp_path / "run")
        (tmp_path / "run" / "mine.txt").write_text("keep")
        own.step(*short(1))
        yield own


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


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "tiny-moe", "mixtral", "gemma3"])
def test_transformers_loads_every_tensor_of_a_saved_run(model, tmp_path, borrowed_ranks):
    source = model if model.startswith("tiny") else tmp_path / model
    if source != model:
        made = multimodal_gemma() if model == "gemma3" else random_model(model_type=model)
        made.save_pretrained(source, max_shard_size="300KB")
        save_tokenizer(source)
    with Trainer(source, device="cpu", dtype="float32", layers=1, lr=1e-2) as trainer:
        trainer.step(*short(0))
        shutil.rmtree(tmp_path / model, ignore_errors=True)
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens := short(1)[0][0]])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values()) and logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    assert Trainer.resume(tmp_path / "run", device="cpu").encode("the cat")
    if model == "gemma3":
        torch.testing.assert_close(loaded.model.vision_tower.state_dict(), made.model.vision_tower.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("fields", [QWEN2_MOE, GLM], ids=["qwen2_moe", "glm4_moe"])
def test_a_run_with_a_shared_expert_loads_in_transformers_and_only_a_selection_bias_stays(
    fields, tmp_path, borrowed_ranks
):
    start = random_model(**fields)
    start.save_pretrained(tmp_path / "start")
    with Trainer(tmp_path / "start", device="cpu", dtype="float32", lr=1e-2, weight_decay=0.1) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        tokens = short(1)[0][0]
        [score] = trainer.score([tokens])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    for name, tensor in loaded.state_dict().items():
        assert torch.equal(tensor, start.state_dict()[name]) == name.endswith("e_score_correction_bias"), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [SMOLLM3, GRANITE, MINISTRAL, None], ids=["smollm3", "granite", "ministral", "mistral3"]
)
def test_transformers_loads_a_run_of_a_dense_family_with_the_parts_that_did_not_run(fields, tmp_path, borrowed_ranks):
    source = random_model(**fields) if fields else multimodal_mistral()
    source.save_pretrained(tmp_path / "source")
    tokens = short(1)[0][0]
    with Trainer(tmp_path / "source", device="cpu", lr=1e-2) as trainer:
        trainer.step([tokens], [[1.0] * (len(tokens) - 1)])
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens])
    loaded, report = type(source).from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    assert logprobs_in(source, tokens) != pytest.approx(score.logprobs, abs=0.1)
    if not fields:
        torch.testing.assert_close(loaded.model.vision_tower.state_dict(), source.model.vision_tower.state_dict())


def test_a_full_disk_leaves_the_last_save_and_the_trainer_as_they_were(trainer, tmp_path):
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["run/model.safetensors"]) + 100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"^cannot save to .*run: File too large$"):
            trainer.save(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    trainer.save(tmp_path / "run")
    assert Trainer.resume(tmp_path / "run").steps == 2 and (tmp_path / "run" / "mine.txt").read_text() == "keep"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_at_any_point_leaves_a_whole_one(trainer, tmp_path):
    trainer.save(tmp_path / "next")
    old, new, manifest = contents(tmp_path / "run"), contents(tmp_path / "next"), saved.read_manifest(tmp_path / "next")
    files = [(name, data) for name, data in new.items() if name not in (MANIFEST, LOCK)]
    outcomes, status = [], 1
    while status:
        shutil.copytree(tmp_path / "run", folder := tmp_path / str(len(outcomes)) / "run")
        if not (child := os.fork()):
            calls = iter(range(len(outcomes)))

            def last_words(call, calls=calls):
                return lambda *x, **y: (
                    os.kill(os.getpid(), signal.SIGKILL) if next(calls, None) is None else call(*x, **y)
                )

            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                setattr(os, name, last_words(getattr(os, name)))
            try:
                write_save(folder, files, manifest.text)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        outcomes.append(Trainer.resume(folder, device="cpu").steps)
        shutil.rmtree(folder / ".saving", ignore_errors=True)  # as the next save does
        assert contents(folder) == (old if outcomes[-1] == 1 else new | {"mine.txt": b"keep"})
    assert outcomes == sorted(outcomes) and min(outcomes.count(1), outcomes.count(2)) > 5


@pytest.mark.slow
def test_a_dead_rank_leaves_the_last_save(small, tmp_path, cpu_ranks):
    with Trainer(**small("dense"), dp=2) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        before = contents(tmp_path / "run")
        os.kill(loaded_model(trainer).backend.send(CallFunction(lambda _: os.getpid()))[1], signal.SIGKILL)
        with pytest.raises(RankError, match="rank 1"):
            trainer.step(*short(1))
        with pytest.raises(InputError, match="after step 1 ended with its ranks"):
            trainer.save(tmp_path / "run")
    assert contents(tmp_path / "run") == before and not list(tmp_path.glob("run/.sav*"))


def test_a_damaged_or_later_run_is_refused_by_name(trainer, tmp_path):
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


def test_a_save_replaces_nothing_that_is_no_saved_run(trainer, tmp_path):
    with pytest.raises(InputError, match=r"it holds config\.json, and is no saved run"):
        trainer.save(tmp_path / "dense")
    with pytest.raises(InputError, match="File exists"):
        trainer.save(tmp_path / "run" / "mine.txt")
    with pytest.raises(InputError, match="is a URL"):
        trainer.save("s3://bucket/run")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "training.json").write_text("{}")
    with pytest.raises(InputError, match=r"it holds training\.json, and is no saved run"):
        trainer.save(tmp_path / "theirs")


def test_a_save_touches_nothing_that_no_save_wrote(trainer, tmp_path, monkeypatch):
    (tmp_path / "run" / "optimizer").rename(tmp_path / "big")
    (tmp_path / "run" / "optimizer").symlink_to("../big")
    mine = [tmp_path / name for name in ("big/notes.txt", "run/chat_template.jinja", "run/mine.txt")]
    for path in mine:
        path.write_text("keep")
    monkeypatch.chdir(tmp_path / "run")
    for _ in range(2):
        trainer.save(".")
    assert [path.read_text() for path in mine] == ["keep"] * 3 and os.path.islink("optimizer")
    assert Trainer.resume(tmp_path / "run").steps == 2


def test_no_file_of_another_models_save_stays(trainer, tmp_path):
    files = {"merges.txt": b"old", "additional_chat_templates/old.jinja": b"", saved.STATE_FILES["masters"]: b""}
    write_save(tmp_path / "other", files.items(), saved.read_manifest(tmp_path / "run").text)
    trainer.save(tmp_path / "other")
    assert contents(tmp_path / "other").keys() == contents(tmp_path / "run").keys() - {"mine.txt"}


def test_an_edited_config_is_named(trainer, tmp_path):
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
            "model.safetensors": 3969920498,
            "optimizer/first_moments.safetensors": 3513056083,
            "optimizer/masters.safetensors": 265873759,
            "optimizer/second_moments.safetensors": 289341173,
        },
    }


def test_a_restarted_script_replaces_another_run_only_with_overwrite(trainer, small, tmp_path):
    before = contents(tmp_path / "run")
    with Trainer(**small("dense")) as restarted:
        for _ in range(2):  # before any step, and after the very step that the folder holds
            with pytest.raises(InputError, match=r"holds a save of another run.*overwrite=True"):
                restarted.save(tmp_path / "run")
            restarted.step(*short(0))
        assert contents(tmp_path / "run") == before
        with pytest.raises(InputError, match="is no saved run"):
            restarted.save(tmp_path / "dense", overwrite=True)
        restarted.save(tmp_path / "run", overwrite=True)
        restarted.save(tmp_path / "run")
    with pytest.raises(InputError, match="holds a save of another run"):
        trainer.save(tmp_path / "run")


def test_a_resumed_run_replaces_its_earlier_saves_but_no_later_one_and_no_branch(trainer, tmp_path):
    trainer.save(tmp_path / "second")
    trainer.step(*short(2))
    trainer.save(tmp_path / "third")
    with Trainer.resume(tmp_path / "second") as branch:
        branch.step(*short(7))
        branch.save(tmp_path / "branch")
    with Trainer.resume(tmp_path / "second") as resumed:
        resumed.save(tmp_path / "run")
        with pytest.raises(InputError, match="or a later one of this run"):
            resumed.save(tmp_path / "third")
        resumed.step(*short(2))
        resumed.save(tmp_path / "third")
        with pytest.raises(InputError, match="holds a save of another run"):
            resumed.save(tmp_path / "branch")


def test_a_second_writer_is_refused_while_the_first_is_at_work(trainer, tmp_path):
    before = contents(tmp_path / "run")
    with ThreadPoolExecutor(1) as other_thread:
        with sole_writer(tmp_path / "run"), pytest.raises(InputError, match="another run is writing to"):
            other_thread.submit(trainer.save, tmp_path / "run", overwrite=True).result()
        assert contents(tmp_path / "run") == before
        other_thread.submit(trainer.save, tmp_path / "run").result()
    assert Trainer.resume(tmp_path / "run").steps == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_race_to_save_leave_one_whole_save(trainer, tmp_path):
    manifest = saved.read_manifest(tmp_path / "run")
    files = [(name, data) for name, data in contents(tmp_path / "run").items() if name not in (MANIFEST, LOCK)]

    def save_again_and_again(refusals):
        all_started.wait(60)  # forking a large process can take longer than all of a writer's saves
        for attempt in range(2000):
            if attempt >= 15 and refusals.value:
                break
            try:
                write_save(tmp_path / "run", files, manifest.text)
            except FolderBusyError:
                refusals.value += 1
                time.sleep(0.002)

    forking = multiprocessing.get_context("fork")
    refusals = forking.Value("i", 0)
    all_started = forking.Barrier(3)
    writers = [forking.Process(target=save_again_and_again, args=[refusals]) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 3 and refusals.value > 0
    assert Trainer.resume(tmp_path / "run").steps == 1


def test_a_run_with_only_the_first_releases_fields_resumes_and_saves_in_place(trainer, tmp_path):
    as_first_saved(tmp_path / "run")
    with Trainer.resume(tmp_path / "run") as resumed:
        resumed.step(*short(1))
        assert_same_states(states(resumed), states(trainer))
        resumed.save(tmp_path / "run")


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_resume_in_another_dtype_samples_from_the_weights_that_it_trains(backend, trainer, tmp_path):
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


def test_a_saved_run_keeps_named_templates_and_lists_the_end_that_it_learned(tmp_path, borrowed_ranks):
    model = save_small(tmp_path / "model", num_hidden_layers=1, eos_token_id=0, bos_token_id=3)
    templates = {"default": "{% for m in messages %}{{m.content}}<end>{% endfor %}", "tool_use": "{{tools|length}}"}
    save_tokenizer(model, chat_template=templates, extra_special_tokens=["<end>"])
    with Trainer(model, device="cpu") as trainer:
        [end] = trainer.encode("<end>")
        trainer.step([[5, end, 6, 7, 8], [5, end]], [[1, 1, 1, 1], [-1]])  # neither teaches it to end a turn
        trainer.save(tmp_path / "run")
        assert not (tmp_path / "run" / "generation_config.json").exists()
        trainer.step([[5, 6, end, 7, 8]], [[0, 1, 0, 0]])
        assert loaded_model(trainer).checkpoint.generation.end_tokens == (0, end)
        trainer.save(tmp_path / "run")
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "run")
    assert (generation.eos_token_id, generation.bos_token_id) == ([0, end], 3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").chat_template == templates
    with Trainer.resume(tmp_path / "run", device="cpu") as resumed:
        resumed.tokenizer.chat_template, resumed.tokenizer.pad_token = "{{ messages }}", "<end>"
        resumed.save(tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert (tokenizer.chat_template, tokenizer.pad_token) == ("{{ messages }}", "<end>")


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
