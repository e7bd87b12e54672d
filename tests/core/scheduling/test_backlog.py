"""The host's table of requests, and the turns that it sends to a replica."""

from collections import Counter

import numpy as np

from samesum.core.notes import listening
from samesum.core.scheduling.backlog import Backlog
from samesum.core.scheduling.messages import STEPS_IN_A_TURN, Turn, TurnReport
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import StepByStep, StepOutput
from samesum.core.settings.settings import Settings
from samesum.core.text.decoding import Detokenizer


class Counting(StepByStep):
    """A stand-in for a model, which continues each sequence with its last token plus one."""

    def step(self, chunks):
        tokens = np.array([chunk.tokens[-1] + 1 for chunk in chunks if chunk.outputs])
        return StepOutput(tokens, -tokens, tokens, *np.zeros((3, len(tokens), 0)))


def backlog_and_scheduler():
    return Backlog(1, Settings()), Scheduler(Counting(), Settings())


def run_turn(backlog, scheduler, **options):
    """Run one turn as a backend does, and return the news that the replica told."""
    told = []
    with listening(told.append):
        finished = scheduler.run(Turn(backlog.take_update(), **options))
    for news in told:
        backlog.hear_tokens(news.new_tokens)
    backlog.hear_report(0, TurnReport(finished, scheduler.pages.idle, Counter()))
    return told


def test_a_replica_tells_nothing_unless_it_is_asked():
    backlog, scheduler = backlog_and_scheduler()
    assert not run_turn(backlog, scheduler, awaited=backlog.add([Request((1,), 5)]))
    told = run_turn(backlog, scheduler, awaited=backlog.add([Request((1,), 5)]), tell_progress=True)
    assert sum(news.tokens for news in told) == 5
    assert not any(news.finished or news.new_tokens for news in told)


def test_a_listener_hears_each_token_of_its_own_request_once_even_if_that_runs_again():
    backlog, scheduler = backlog_and_scheduler()
    heard = []
    backlog.add([Request((100,), 30)])
    ids = backlog.add([Request((0,), 20)], on_tokens=lambda index, new: heard.append((index, *new[:3])))
    told = run_turn(backlog, scheduler)
    assert len(heard) == STEPS_IN_A_TURN - 1  # the last step's output has not been read
    assert all(list(news.new_tokens) == list(ids) for news in told)
    backlog.start_afresh()
    run_turn(backlog, scheduler, awaited=ids)
    assert heard == [(0, start, [start + 1], [-start - 1]) for start in range(20)]


def test_submitted_requests_are_handed_out_as_they_end_and_leave_nothing_behind():
    backlog, scheduler = backlog_and_scheduler()
    submission = backlog.add([Request((1,), 4), Request((1,), 2), Request((1,), 50)], submitted=True)
    call = backlog.add([Request((1,), 1), Request((1,), 6)])
    run_turn(backlog, scheduler, awaited=call)
    assert [len(result.tokens) for result in backlog.results(call)] == [1, 6]
    backlog.remove(call)
    for index in (1, 0):
        entry = backlog.first_ended_submitted()
        assert (entry.id, entry.first_id) == (submission[index], submission.start)
        backlog.remove([entry.id])
    assert backlog.first_ended_submitted() is None
    assert [entry.id for entry in backlog.submission(submission.start)] == [submission[2]]
    backlog.remove(submission)
    run_turn(backlog, scheduler)
    assert not (backlog.has_submissions or backlog.unfinished_count or scheduler.unfinished)


def test_a_request_that_goes_on_from_its_tokens_still_finds_a_stop_text_that_began_before():
    backlog, scheduler = backlog_and_scheduler()
    ids = backlog.add([Request((ord("a"),), 20, stop_texts=("cdef",))], on_tokens=lambda *_: None)
    run_turn(backlog, scheduler, detokenizer=Detokenizer.for_bytes(), most_steps=4)
    backlog.weight_version = 1
    backlog.start_afresh()
    run_turn(backlog, scheduler, awaited=ids)
    [result] = backlog.results(ids)
    assert (bytes(result.tokens), result.weight_versions) == (b"bcdef", [0, 0, 0, 1, 1])
