"""`samesum verify RUN`."""

import json
import shutil
from functools import partial

import pytest

from samesum import InputError, Trainer
from samesum.backends import accumulator
from samesum.backends.on_ranks import OnRanks
from samesum.core.training import saved
from tests.checkpoints import save_small, save_tokenizer
from tests.training.runs import as_first_saved

TEMPLATE = "{% for m in messages %}{{m.role[0]}}:{{m.content}}<eos>{% endfor %}{{'a:' if add_generation_prompt}}"
WORDS = ("cat", "boat", "gull")


def write_data(path, words=WORDS):
    chats = [[{"role": "user", "content": "the"}, {"role": "assistant", "content": word}] for word in words]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def with_fields(contents, **fields):
    return json.dumps(json.loads(contents) | fields).encode()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    return save_tokenizer(save_small(tmp_path_factory.mktemp("model"), num_hidden_layers=1))


@pytest.fixture
def train(samesum, saved_model, tmp_path, borrowed_ranks):
    """Runs `samesum train` on three examples, one a step, with the model and the data in the current directory."""
    shutil.copytree(saved_model, tmp_path / "base")
    write_data(tmp_path / "data.jsonl")
    flags = ["--model", "base", "--device", "cpu", "--batch-size", 1, "--lr", 3e-3, "--chat-template", TEMPLATE]
    return partial(samesum, "train", "data.jsonl", *flags)


def test_a_run_holds_with_no_flag_and_each_forgery_is_named(train, samesum, tmp_path):
    assert train("--out", "run", "--no-shuffle", "--schedule", "cosine", "--warmup-steps", 1).status == 0
    status, out, _ = samesum("verify", "run")
    assert (
        status == 0 and "verified: steps 1 to 3 of 3" in out and "model.safetensors" in out and "unchecked" not in out
    )

    def with_second_line(field, value, contents):
        lines = [json.loads(line) for line in contents.splitlines()]
        lines[1][field] = value
        return "".join(json.dumps(line) + "\n" for line in lines).encode()

    for file, change, finding in (
        ("data.jsonl", lambda x: x.replace(b"gull", b"day"), "step 3 differs in `inputs`"),
        ("base/model.safetensors", lambda x: x[:-2] + bytes([x[-2] ^ 1, x[-1]]), "step 1 differs in `start`"),
        ("run/digests.jsonl", partial(with_second_line, "masters", "0" * 16), "step 2 differs in `masters`"),
        ("run/losses.jsonl", partial(with_second_line, "loss", 0.5), "step 2 differs in `loss`: losses.jsonl has 0.5"),
        ("run/model.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1]), "are not those in model.safetensors"),
        ("run/config.json", partial(with_fields, rms_norm_eps=0.5), "with its config.json the folder loads as another"),
    ):
        honest = (tmp_path / file).read_bytes()
        (tmp_path / file).write_bytes(change(honest))
        status, out, _ = samesum("verify", "run")
        assert status == 1 and out.startswith("NOT verified") and finding in out
        (tmp_path / file).write_bytes(honest)


@pytest.mark.slow
def test_a_wrong_update_in_the_run_is_found_at_its_step(train, samesum, monkeypatch):
    honest = accumulator.norm_and_update

    def faulty(squares, recipe, progress):
        grad_norm, update = honest(squares, recipe, progress)
        return grad_norm, update._replace(eps=2 * update.eps) if progress.steps == 2 else update

    with monkeypatch.context() as patch:
        patch.setattr(accumulator, "norm_and_update", faulty)
        assert train("--out", "run").status == 0
    status, out, _ = samesum("verify", "run", "--json")
    verdict = json.loads(out)
    assert status == 1 and verdict["differing_step"] == 2 and "`masters`" in verdict["difference"]
    status, out, _ = samesum("verify", "run", "--steps", 1)
    assert status == 0 and "unchecked: the steps after 1, and the saved tensors" in out


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--lora-r", 2, "--lora-target-modules", "q_proj,down_proj"], marks=pytest.mark.slow, id="lora"),
        pytest.param(["--frozen", "*embed*", "--share-prefixes", "--seed", 3], marks=pytest.mark.large, id="frozen"),
        pytest.param(["--quantization", "fp8-token", "--bits-version", 1], marks=pytest.mark.large, id="fp8"),
    ],
)
def test_a_resumed_run_holds_from_its_base_and_from_a_save_on_other_layouts(train, samesum, tmp_path, flags):
    assert train("--out", "run", "--steps", 1, *flags).status == 0
    shutil.copytree(tmp_path / "run", tmp_path / "earlier")
    assert train("--out", "run", "--steps", 4, *flags).status == 0
    status, out, _ = samesum("verify", "run", "--tp", 2)
    assert status == 0 and "steps 1 to 4 of 4" in out and "masters.safetensors" in out
    status, out, _ = samesum("verify", "run", "--from", "earlier", "--dp", 2)
    assert status == 0 and "steps 2 to 4 of 4" in out and "unchecked: the steps before 2" in out
    status, _, err = samesum("verify", "run", "--from", "run")
    assert status == 2 and "no step up to 4 is left" in err


@pytest.mark.slow
def test_a_copy_without_tensors_finds_what_has_moved_and_says_what_it_lacks(train, samesum, tmp_path):
    assert train("--out", "run", "--steps", 1).status == 0
    (tmp_path / "sent").mkdir()
    for file in ("run/training.json", "run/digests.jsonl", "data.jsonl"):
        shutil.move(tmp_path / file, tmp_path / "sent")
    (tmp_path / "base").rename(tmp_path / "moved")
    status, _, err = samesum("verify", "sent")
    assert status == 2 and "give its place as --model" in err
    status, out, _ = samesum("verify", "sent", "--model", "moved")
    assert status == 1 and out.startswith("NOT verified") and "the folder lacks them: model.safetensors" in out
    status, out, _ = samesum("verify", "sent", "--model", "moved", "--steps", 1)
    assert status == 0 and f"the local folder {tmp_path / 'moved'}" in out and "the folder lacks them" in out


@pytest.mark.large
def test_an_adapters_scale_is_compared_and_the_place_of_its_base_is_not(train, samesum, tmp_path):
    assert train("--out", "run", "--steps", 1, "--lora-r", 2).status == 0
    (tmp_path / "base").rename(tmp_path / "moved")
    assert samesum("verify", "run", "--model", "moved").status == 0
    config = tmp_path / "run/adapter_config.json"
    config.write_bytes(with_fields(config.read_bytes(), lora_alpha=77))
    status, out, _ = samesum("verify", "run", "--model", "moved")
    assert status == 1 and "with its adapter_config.json" in out


@pytest.mark.slow
def test_a_run_notes_its_own_kind_of_card(train, samesum, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OnRanks, "device_kind", lambda _: "(12, 0)")
        assert train("--out", "run", "--steps", 1).status == 0
    assert saved.read_manifest(tmp_path / "run").arithmetic == "(12, 0)"
    assert "on a card of that kind" in samesum("verify", "run").err
    with Trainer("base", device="cpu") as trainer, pytest.raises(InputError, match="and the replay exact"):
        trainer.verifying("run").__enter__()


def test_what_cannot_be_replayed_is_refused(train, samesum, tmp_path):
    assert train("--out", "run", "--steps", 1).status == 0
    with Trainer("base", device="cpu") as trainer:
        trainer.step([[1, 2]], [[1]])
        trainer.save("loop")
    as_first_saved(shutil.copytree(tmp_path / "run", tmp_path / "old"))

    def with_manifest(name, change):
        manifest = saved.read_manifest(shutil.copytree(tmp_path / "run", tmp_path / name))
        change(manifest)
        (tmp_path / name / "training.json").write_text(manifest.text({}))
        return name

    def name_data_on_hub(manifest):
        manifest.notes["samesum train"]["sources"].update(data="someone/data", data_path=None)

    for arguments, message in (
        ([with_manifest("fetches", name_data_on_hub)], "give --data 'someone/data'"),
        ([with_manifest("opens", lambda manifest: manifest.options.update(lora_modules=["a=b"]))], "unknown option"),
        (["old"], "has no digests, so nothing was verified"),
        (["loop"], "trainer.verifying"),
        (["base"], "no saved run"),
        (["run", "--steps", 2], "ends at step 1"),
        (["run", "--dtype", "float32"], "has the dtype bfloat16"),
        (["run", "--sample", 1], "--sample is for a file"),
        (["data.jsonl", "--from", "run"], "--from is for a run's folder"),
    ):
        status, out, err = samesum("verify", *arguments)
        assert status == 2 and message in err and not out


@pytest.mark.large
def test_jax_replays_a_run_from_this_device(train, samesum, device):
    assert train("--out", "run", "--steps", 2, "--device", device, "--tp", 2).status == 0
    assert samesum("verify", "run").status == 0
    status, out, _ = samesum("verify", "run", "--backend", "jax")
    assert status == 0 and "steps 1 to 2 of 2" in out and "model.safetensors" in out


@pytest.mark.large
def test_a_cpu_replays_a_run_with_a_gpus_arithmetic_in_jax(train, samesum):
    assert train("--out", "run", "--steps", 1, "--backend", "jax", "--arithmetic", "hopper").status == 0
    assert samesum("verify", "run").status == 0
    assert samesum("verify", "run", "--backend", "jax", "--arithmetic", "exact").status == 1
