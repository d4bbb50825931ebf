"""Prometheus metrics. Where one means what vLLM's does, it has vLLM's name."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client import generate_latest as render
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from service.api.keys import ADMIN
from service.api.state import State, Visit
from service.schemas import Done, Token

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = {
    "prompt_tokens": ("content_tokens", "Prompt tokens of finished generations."),
    "prefix_cache_queries": ("content_tokens", "Prompt tokens sought in the prefix cache."),
    "prefix_cache_hits": ("cached_content_tokens", "Prompt tokens found there."),
    "context_cache_queries": ("context_tokens", "Context tokens sought in the context cache."),
    "context_cache_hits": ("cached_context_tokens", "Context tokens found there."),
}


class Metrics:
    """What requests do is counted by `key`, the number of the API key that sent them."""

    def __init__(self, state: State):
        self._state, self._registry = state, CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["key", *labels], "sidegate", registry=self._registry)

        def seconds(name: str, meaning: str) -> Histogram:
            where = {"namespace": "sidegate", "registry": self._registry, "buckets": _SECONDS}
            return Histogram(f"{name}_seconds", meaning, ["key"], **where)  # type: ignore[arg-type]

        self._first = seconds("time_to_first_token", "From a request's arrival.")
        self._gaps = seconds("inter_token_latency", "Between one answer's tokens.")
        self._whole = seconds("e2e_request_latency", "From arrival to a generation's end.")
        self._tokens = {name: counter(name, meaning) for name, (_, meaning) in _TOKENS.items()}
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._finished = counter("request_success", "Finished answers.", "finished_reason")
        self.responses = counter("http_requests", "Responses.", "route", "status")

    def watch(self, visit: Visit) -> Callable[[Token], None]:
        """To be called with each token of one generation."""
        first, gaps = self._first.labels(visit.caller), self._gaps.labels(visit.caller)
        generated, latest = self._generated.labels(visit.caller), dict[int | None, float]()

        def observe(token: Token) -> None:
            now, before = time.perf_counter(), latest.get(token.index)
            (first if before is None else gaps).observe(now - (before or visit.started))
            latest[token.index] = now
            generated.inc()

        return observe

    def finish(self, visit: Visit, done: Done) -> None:
        self._whole.labels(visit.caller).observe(time.perf_counter() - visit.started)
        for name, (field, _) in _TOKENS.items():
            self._tokens[name].labels(visit.caller).inc(getattr(done.usage, field))
        for answer in done.answers:
            self._finished.labels(visit.caller, answer.finish_reason).inc()

    def page(self, caller: str) -> bytes:
        """An API key sees the shared gauges and its own counts. The admin key sees all."""
        for metric in (
            self._first,
            self._gaps,
            self._whole,
            self._generated,
            *self._tokens.values(),
        ):
            if caller != ADMIN:
                metric.labels(caller)  # So that they show, as zeros, before the first request.
        families = [*self._registry.collect(), *self._engine()]
        for family in families:
            family.samples = [
                sample
                for sample in family.samples
                if caller in (ADMIN, sample.labels.get("key", caller))
                and not sample.name.endswith("_created")
            ]
        return render(_Collected(families))

    def _engine(self) -> Iterator[Metric]:
        if not (activator := self._state.activator):
            return
        loop = activator.engine.loop
        load = loop.load
        for name, meaning, value in (
            ("num_requests_running", "Sequences in the batch.", load.running),
            ("num_requests_waiting", "Sequences in the queue.", load.waiting),
            (
                "kv_cache_usage_perc",
                "KV pages in use; 1 is all.",
                load.kv_pages_used / load.kv_pages,
            ),
        ):
            yield GaugeMetricFamily(f"sidegate_{name}", meaning, value)
        for name, meaning, value in (
            ("num_preemptions", "Sequences that gave their pages up.", loop.preemptions),
            ("checkpoint_swaps", "Changes of the active checkpoints.", activator.swaps),
            ("checkpoint_swap_failures", "Changes that were refused.", activator.failed_swaps),
        ):
            yield CounterMetricFamily(f"sidegate_{name}", meaning, value)


class _Collected:
    def __init__(self, families: list[Metric]):
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
