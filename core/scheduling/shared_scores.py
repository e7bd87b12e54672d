"""Scores the blocks with which several prompts of a call begin only once.

The prefix cache alone cannot spare them, because every row of a scored prompt has a target. So a later request asks
only for the logprobs after the shared blocks, and its result gets the others from the earlier request's.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.pages import extend_keys
from samesum.core.scheduling.requests import Request, Result


def _may_share(requests: Sequence[Request]) -> list[int]:
    """Return the indices of the requests that score a whole prompt, and whose first block another one has too."""
    first_blocks = {
        index: request.prompt[:KEY_BLOCK]
        for index, request in enumerate(requests)
        if not request.max_tokens and request.context == 1 and request.inputs >= KEY_BLOCK
        if not request.redraws_after
    }
    counts = Counter(first_blocks.values())
    return [index for index, block in first_blocks.items() if counts[block] > 1]


def _joined(source: Result, places: int, later: Result) -> Result:
    """Put the first places of one result before another's. A caller may edit either, so they share no dictionary."""
    return replace(
        later,
        tokens=source.tokens[:places] + later.tokens,
        logprobs=source.logprobs[:places] + later.logprobs,
        top=[dict(place) for place in source.top[:places]] + later.top,
        entropies=source.entropies[:places] + later.entropies,
        best=source.best[:places] + later.best,
    )


class SharedScores:
    """Shortens a call's requests, and completes their results. Only requests with equal settings and adapters share.

    Attributes:
        requests: What to run in place of the call's requests, in their order.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = list(requests)
        self._sources: dict[int, int] = {}  # for each shortened request, the earlier one that has its first places
        self._whole: dict[int, Result] = {}
        self._waiting: defaultdict[int, dict[int, Result]] = defaultdict(dict)  # by the source that has not ended

        first_with_page: dict[object, int] = {}
        for index in _may_share(requests):
            request = requests[index]
            keys = extend_keys([], array("i", request.prompt[:-1]), request.key_before_prompt)
            sources = [first_with_page.setdefault((key, request.sampling, request.top_logprobs), index) for key in keys]
            if shared_pages := len(sources) - sources.count(index):
                self._sources[index] = sources[shared_pages - 1]
                self.requests[index] = replace(request, context=shared_pages * KEY_BLOCK)

    @property
    def shortens_any(self) -> bool:
        """Whether `requests` differ from the call's."""
        return bool(self._sources)

    def complete(self, ended: Mapping[int, Result]) -> dict[int, Result]:
        """Take results of `requests` by index, in any order, and return the whole results that are new."""
        new_results = {}
        pending = [(index, result) for index, result in ended.items() if index not in self._whole]
        while pending:
            index, result = pending.pop()
            source = self._sources.get(index)
            if source is not None and source not in self._whole:
                self._waiting[source][index] = result
                continue
            if source is not None:
                result = _joined(self._whole[source], self.requests[index].context - 1, result)
            self._whole[index] = result
            new_results[index] = result
            pending += self._waiting.pop(index, {}).items()
        return dict(sorted(new_results.items()))

    def all_results(self, results: Sequence[Result]) -> list[Result]:
        """Return the whole result of every request of the call, from those of all `requests`."""
        self.complete(dict(enumerate(results)))
        return [self._whole[index] for index in range(len(results))]
