"""Prometheus' metrics, under vLLM's names. They cost work for each request and each scrape, and none for a token."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from samesum.outputs import stats_of
from samesum.server.protocol.served import ServedModel
from samesum.serving_loop import ServingLoop

_LABEL = "model_name"
_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    """Counts a server's requests, and reads the engine's own counts when it is scraped."""

    def __init__(self, served: ServedModel, loop: ServingLoop) -> None:
        self._served = served
        self._loop = loop
        self._name = served.names[0]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self._prompt_tokens = self._counter("vllm:prompt_tokens", "Tokens of admitted prompts.").labels(self._name)
        self._new_tokens = self._counter("vllm:generation_tokens", "Tokens of ended sequences.").labels(self._name)
        self._ended = self._counter("vllm:request_success", "Sequences that ended.", "finished_reason")
        self._errors = self._counter("samesum:request_errors", "Requests to generate that failed.", "status")
        self._departures = self._counter("samesum:disconnects", "Clients that left early.").labels(self._name)
        self._latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to a sequence's end.")
        self._first_token = self._histogram("vllm:time_to_first_token_seconds", "From arrival to a first chunk.")

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, [_LABEL, *labels], registry=self._registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(name, description, [_LABEL], buckets=_SECONDS, registry=self._registry).labels(self._name)

    def collect(self) -> Iterator[Metric]:
        """Yield what the engine counts itself. The registry calls this."""
        occupancy = self._loop.occupancy
        stats = stats_of(self._served.model)
        used_share = occupancy.pages_in_use / max(occupancy.pages, 1)
        for kind, name, description, value in (
            (GaugeMetricFamily, "vllm:num_requests_running", "Sequences that hold pages.", occupancy.running),
            (GaugeMetricFamily, "vllm:num_requests_waiting", "Sequences that wait to run.", occupancy.waiting),
            (GaugeMetricFamily, "vllm:kv_cache_usage_perc", "The share of the pages that is in use.", used_share),
            (CounterMetricFamily, "vllm:prefix_cache_hits", "Tokens that a prefix spared.", stats.cached_tokens),
            (CounterMetricFamily, "vllm:num_preemptions", "Sequences that gave their pages up.", stats.preemptions),
        ):
            family = kind(name, description, labels=[_LABEL])
            family.add_metric([self._name], value)
            yield family

    def text(self) -> bytes:
        """Return all metrics in Prometheus' text format."""
        return generate_latest(self._registry)

    def admitted(self, prompt_tokens: int) -> None:
        """Count a request that the engine has taken."""
        self._prompt_tokens.inc(prompt_tokens)

    def first_chunk(self, arrival: float) -> None:
        """Count the wait for a stream's first chunk. `arrival` is the request's `time.monotonic()`."""
        self._first_token.observe(time.monotonic() - arrival)

    def ended(self, arrival: float, finish_reason: str, new_tokens: int) -> None:
        """Count a sequence that has ended."""
        self._latency.observe(time.monotonic() - arrival)
        self._ended.labels(self._name, finish_reason).inc()
        self._new_tokens.inc(new_tokens)

    def failed(self, status: int) -> None:
        """Count a request that was refused, or that failed on its way."""
        self._errors.labels(self._name, str(status)).inc()

    def departed(self) -> None:
        """Count a client that left before its answer had ended."""
        self._departures.inc()
