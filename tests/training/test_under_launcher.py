"""A trainer whose ranks are the processes of another launcher."""

import pytest

from samesum import Trainer
from tests.commands import as_external_ranks

pytestmark = pytest.mark.slow
START = """
        import os, time, psutil, torch
        from samesum import InputError, RankError, Trainer
        from samesum.backends.messages import CallFunction
        from samesum.engine import loaded_model
        os.chdir(os.environ["FOLDER"])
        rank = int(os.environ["RANK"])
        options = dict(device="cpu", launcher="external", tp=2)
        batch = [[1, 2, 3]], [[1, 1]]
"""


def run(program, folder):
    return as_external_ranks(START + program, *[{"FOLDER": str(folder)}] * 2)


def test_a_late_process_and_a_failed_step_cost_nothing_and_only_the_first_gathers_a_save(tmp_path):
    program = """
        from samesum.backends import learning
        from samesum.torch_backend.comm import channel, peers
        from samesum.torch_backend.ranks import external, world
        with Trainer("tiny", layers=1, **options) as trainer:
            trainer.step(*batch)
            sockets = psutil.Process().net_connections()
            addresses = {each.laddr.ip for each in sockets if each.status == "LISTEN"}

            def fail_on_the_second(rank_state):
                if rank:
                    raise InputError("too little memory")
                rank_state.runner.group.all_reduce(torch.ones(1))

            try:
                loaded_model(trainer).backend.send(CallFunction(fail_on_the_second))
            except InputError as error:
                cause = str(error)

            for module in (channel, peers, external, world):
                module.PATIENCE = 0.1  # with the timeout below, any wait within a job ends after 3 s
            backend = loaded_model(trainer).backend
            backend.settings = __import__("dataclasses").replace(backend.settings, timeout=3)
            time.sleep(0 if rank else 5)
            trainer.step(*batch)

            gathered, assembled = [], learning.assembled
            learning.assembled = lambda *given: gathered.append(whole := assembled(*given)) or dict(whole)
            trainer.save("run")
            print(addresses, cause, trainer.steps, sum(map(bool, gathered)))
    """
    assert run(program, tmp_path) == [f"{{'127.0.0.1'}} too little memory 2 {count}" for count in (3, 0)]
    assert Trainer.resume(tmp_path / "run").steps == 2


def test_an_error_in_one_process_is_saved_by_all_and_a_missing_folder_is_named(tmp_path):
    program = """
        try:
            with Trainer("tiny", layers=1, **options) as trainer:
                trainer.step(*batch)
                trainer.step(*batch) if rank == 0 else 1 / 0
        except (RankError, ZeroDivisionError) as error:
            folder = error.__notes__[-1].partition("saved to ")[2].partition(";")[0]
        trainer = Trainer("tiny", layers=1, **options) if rank else Trainer.resume(folder, **options)
        try:
            trainer.step([[1, 2 + trainer.steps]], [[1]])
        except RankError as error:
            print(error)
    """
    message = "rank 1 has not resumed the same save as rank 0; see that the run's folder is there on every node"
    assert run(program, tmp_path) == [message] * 2
    [folder] = tmp_path.iterdir()
    assert Trainer.resume(folder).steps == 1


def test_a_loss_function_may_be_slow_or_fail_in_one_process(tmp_path):
    program = """
        from samesum.torch_backend.comm import channel, peers
        from samesum.torch_backend.ranks import external, world
        sequences = [[1, 2, 3], [4, 5, 6]]

        def slow(index, logprobs):
            time.sleep(5 * rank * index)
            return -logprobs.sum()

        with Trainer("tiny", layers=1, pack_tokens=3, **options) as trainer:
            expected = trainer.step([[1, 2, 3], *sequences], [[1, 1]] * 3, lr=0).grad_norm
            trainer.forward_backward(*batch)
            for loss in (lambda index, x: x.sum() * (1 / (1 - rank * index)), lambda index, x: x.sum() * rank):
                try:
                    trainer.forward_backward(sequences, loss=loss)
                except (RankError, ZeroDivisionError) as error:
                    print(str(error).partition(".")[0], end="; ")

            for module in (channel, peers, external, world):
                module.PATIENCE = 0.1  # with the timeout below, any wait within a job ends after 3 s
            backend = loaded_model(trainer).backend
            backend.settings = __import__("dataclasses").replace(backend.settings, timeout=3)
            print(trainer.step(sequences, loss=slow).grad_norm == expected)
    """
    ending = "rank 1 has other gradients of the loss than rank 0; True"
    assert run(program, tmp_path) == [f"the loss function failed on rank 1; {ending}", f"division by zero; {ending}"]


@pytest.mark.large
def test_all_processes_see_the_same_stream_and_go_on_with_it_under_new_weights(tmp_path):
    program = """
        with Trainer("tiny", layers=1, lr=1e-2, **options) as trainer:
            for count, piece in enumerate(trainer.stream([1, 2], max_tokens=4), 1):
                if count == 2:
                    trainer.step(*batch, in_flight="recompute")
            answer = piece.generation
            [score] = trainer.score([[1, 2, *answer.token_ids]])
            print(answer.weight_versions, score.logprobs[-2:] == answer.logprobs[-2:])
    """
    assert run(program, tmp_path) == ["[0, 0, 1, 1] True"] * 2
