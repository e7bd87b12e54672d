"""The rollouts of the TRL example, with a stand-in for TRL's trainer."""

from types import SimpleNamespace

import pytest

from samesum import Engine
from samesum.experiments.examples.trl_rollouts import rollouts
from tests.checkpoints import random_model

GROUP = [[5, 17, 9]] * 4


@pytest.mark.usefixtures("borrowed_ranks")
def test_processes_that_share_a_group_draw_distinct_samples_and_the_same_as_one_process(tmp_path):
    model = random_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path)

    def completions(engine, step, processes):
        drawn = []
        for process in range(processes):
            trainer = SimpleNamespace(
                model=model,
                temperature=2.0,
                args=SimpleNamespace(max_completion_length=4),
                state=SimpleNamespace(global_step=step),
                accelerator=SimpleNamespace(num_processes=processes, process_index=process),
            )
            drawn += rollouts(engine, GROUP[: len(GROUP) // processes], trainer)["completion_ids"]
        return list(map(tuple, drawn))

    with Engine(tmp_path, device="cpu") as engine:
        first, second = (completions(engine, step, processes=2) for step in (0, 1))
        assert len({*first, *second}) == 2 * len(GROUP)
        assert completions(engine, 1, processes=1) == second
