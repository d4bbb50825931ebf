"""Sends requests with one context to one replica, whose caches hold it."""

import hashlib

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

_LEAD = 4  # Requests by which that replica may be busier than the idlest, before others help.


class ContextRouter(RequestRouter):
    """Ray shows a router no body, only ROUTING_HEADER. It takes a rank's shortest queue."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if not (candidate_replicas and pending_request and pending_request.metadata.session_id):
            return [candidate_replicas]
        context = pending_request.metadata.session_id

        def pull(replica: RunningReplica) -> bytes:  # Only a lost replica's contexts ever move.
            return hashlib.sha256(f"{context} {replica.replica_id.unique_id}".encode()).digest()

        def queue(replica: RunningReplica) -> int:
            return self.replica_queue_len_cache.get(replica.replica_id) or 0

        home = max(candidate_replicas, key=pull)
        busy = queue(home) >= min(map(queue, candidate_replicas)) + _LEAD
        return [candidate_replicas] if busy else [[home], candidate_replicas]
