"""Short training runs."""

import json
import zlib
from dataclasses import replace

import numpy as np

from samesum.core.training.learner import STATES
from samesum.testing import assert_same_bits
from tests.specs import BIASED, DENSE, GROUPED, LATENT, POSITIONAL, SINKS, SPEC, TWO_LATENTS, WINDOWED

SPECS = {
    "dense": replace(SPEC, blocks=(DENSE,), context=256),
    "experts": replace(SPEC, blocks=(BIASED,), tied_head=False, context=256),
    "positions": replace(SPEC, blocks=POSITIONAL, context=256),
    "sinks": replace(SPEC, blocks=(SINKS,), context=256),
    "latents": replace(SPEC, blocks=(LATENT, TWO_LATENTS), context=256),
    "others": replace(SPEC, blocks=(WINDOWED, GROUPED), norm_offset=1, logit_cap=0.5, context=256),
}


def batch(seed, lengths=(131, 1, 9), packs=4, vocabulary=140):
    """All packs have one shape, for which JAX compiles once. Some weights are zero, as a prompt's are."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(vocabulary, size=n).tolist() for n in lengths * packs]
    return sequences, [random.normal(size=len(x) - 1) * (np.arange(len(x) - 1) > 2) for x in sequences]


def short(seed):
    return batch(seed, (20, 7), 3)


def groups(seed, packs=2):
    """Return sequences and weights whose packs all have one tree, for which JAX compiles once.

    It has two levels, forks with two and three targets, a sequence with no row of its own, and a prefix of another.
    """
    random = np.random.default_rng(seed)
    sequences = []
    for _ in range(packs):
        system, prompt, other_prompt, answer = (random.integers(5, 140, size=n).tolist() for n in (64, 63, 65, 4))
        first = [*system, 0, *prompt]
        second = [*system, 1, *other_prompt, *answer]
        sequences += [[*first, 2, *answer], [*first, 3, *answer[:3]], [*first, 4], [7], first[:65], second[:-1]]
        sequences.append([*second[:130], *answer[:0:-1]])
    weights = [random.normal(size=len(tokens) - 1) * (np.arange(len(tokens) - 1) > 40) for tokens in sequences]
    return sequences, weights


def states(trainer):
    return {(part, name): x for part in ("weights", *STATES) for name, x in trainer.state_dict(part).items()}


def assert_same_states(found, expected):
    assert found.keys() == expected.keys()
    for key, x in expected.items():
        assert_same_bits(found[key], x, what=" of ".join(key))


def as_first_saved(folder):
    """Cut a run's manifest down to the fields that the first release with a trainer wrote."""
    fields = json.loads((folder / "training.json").read_text())
    checksums = fields.pop("crc32")
    first_fields = ("format", "samesum", "recipe", "progress", "options", "takes_bytes", "notes")
    fields = {name: fields[name] for name in first_fields}
    fields["options"] = {name: fields["options"][name] for name in ("dtype", "invariance", "bits_version", "seed")}
    fields["notes"].get("samesum train", {}).pop("token_rules", None)
    fields["notes"].get("samesum train", {}).pop("sources", None)
    checksums.pop("digests.jsonl", None)
    (folder / "digests.jsonl").unlink(missing_ok=True)
    checksums["training.json"] = zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    (folder / "training.json").write_text(json.dumps(fields | {"crc32": checksums}))
    (folder / ".lock").unlink()


def contents(folder):
    """Return the bytes of every file under a folder, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
