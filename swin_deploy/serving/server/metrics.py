"""What a server tells Prometheus. No label has a value that a client chose."""

from __future__ import annotations

import prometheus_client as prometheus

from swin_deploy.serving.server.replies import Reply

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    """The figures of one server, with those of its process."""

    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "swin_deploy_requests", "Requests that ended.", ["model", "endpoint", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "swin_deploy_request_seconds", "The time of a request.", ["model", "endpoint"], registry=registry
        )
        self._batches = prometheus.Histogram(
            "swin_deploy_batch_size", "Rows in a run of the graph.", ["model"], buckets=_BATCH_SIZES, registry=registry
        )
        self.queue = prometheus.Gauge(
            "swin_deploy_queue", "Images and inference requests that wait or run.", registry=registry
        )
        self.held_bytes = prometheus.Gauge(
            "swin_deploy_held_bytes", "The bodies and answers that are in memory.", registry=registry
        )

    def count_request(self, model: str, endpoint: str, status: int, seconds: float) -> None:
        self._requests.labels(model, endpoint, status).inc()
        self._seconds.labels(model, endpoint).observe(seconds)

    def count_batch(self, model: str, rows: int) -> None:
        self._batches.labels(model).observe(rows)

    def reply(self, accept: str) -> Reply:
        encode, content_type = prometheus.exposition.choose_encoder(accept)
        return Reply(encode(self._registry), content_type)
