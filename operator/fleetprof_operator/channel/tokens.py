"""Asks the API server whose token this is, and for which node.

Anyone who can reach the port can cause a TokenReview, so they are paced. An answer is remembered
briefly, and an address whose tokens keep failing is refused unheard, so that it can't use up the
pace that real agents need.
"""

import asyncio
import hashlib
import re
import time
from collections import OrderedDict
from typing import Any, NamedTuple

from fleetprof.api.protocol import TOKEN_PATTERN
from fleetprof.daemon.bucket import Bucket, Buckets
from fleetprof.kube.errors import ApiError
from fleetprof_operator.channel.bounds import MAX_MESSAGE, clip
from fleetprof_operator.channel.refusals import Reason, RefusalError
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import ChannelOptions

REVIEWS_PER_S = 250
FAILURES_AT_ONCE = 20
_FAILURES_PER_S = 1.0
_CONCURRENT_REVIEWS = 32
_RECHECKS_PER_S = 20
_REMEMBER_S = 10.0
_MAX_REMEMBERED = 10_000
_PATH = "/apis/authentication.k8s.io/v1/tokenreviews"
_NODE_NAME = "authentication.kubernetes.io/node-name"


class Review(NamedTuple):
    """A node, or the arguments of a refusal."""

    node: str = ""
    refusal: tuple[Reason, str, str] | None = None


def judge(status: dict[str, Any], user: str, audience: str) -> Review:
    """Read a TokenReview's status."""
    wrong_audience = f"the token is not for the audience {audience}"
    if status.get("authenticated") is not True:
        error = clip(str(status.get("error", "")), MAX_MESSAGE)
        if "audiences" in error:
            return Review(refusal=(Reason.WRONG_AUDIENCE, wrong_audience, error))
        message = "the API server does not accept the token"
        return Review(refusal=(Reason.INVALID_TOKEN, message, error))
    found = status.get("user") or {}
    name = clip(str(found.get("username", "")), MAX_MESSAGE)
    # An authenticator that knows nothing of audiences passes any token of its own.
    if audience not in (status.get("audiences") or ()):
        return Review(refusal=(Reason.WRONG_AUDIENCE, wrong_audience, name))
    if found.get("username") != user:
        message = f"the token is of {name}, which is not the agents' ServiceAccount"
        return Review(refusal=(Reason.WRONG_ACCOUNT, message, f"expected {user}"))
    nodes = (found.get("extra") or {}).get(_NODE_NAME) or []
    if len(nodes) != 1 or not nodes[0]:
        message = "the token names no node: it must be projected into a pod, on Kubernetes 1.30+"
        return Review(refusal=(Reason.NO_NODE, message, ""))
    return Review(nodes[0])


class Tokens:
    def __init__(self, kube: Kube, metrics: Metrics, options: ChannelOptions) -> None:
        self._kube = kube
        self._metrics = metrics
        self._user = f"system:serviceaccount:{options.namespace}:{options.service_account}"
        self._audience = options.audience
        self._recheck_s = options.recheck_s
        self._remember_s = min(_REMEMBER_S, options.recheck_s / 2)
        self._slots = asyncio.Semaphore(_CONCURRENT_REVIEWS)
        self._pace = Bucket(REVIEWS_PER_S, REVIEWS_PER_S)
        self._reviews: OrderedDict[bytes, tuple[float, Review]] = OrderedDict()
        self._failures = Buckets(_FAILURES_PER_S, FAILURES_AT_ONCE, _MAX_REMEMBERED)

    def recheck_after_s(self, nodes: int) -> float:
        """A large fleet is checked less often, which keeps the API server's load level."""
        return max(self._recheck_s, nodes / _RECHECKS_PER_S)

    async def node_of(self, token: str, source: str | None) -> str:
        """Raises RefusalError. `source` is the peer's host, or None for one already admitted."""
        if not token:
            raise RefusalError(Reason.NO_TOKEN, "no token was sent: see the agent's --token-file")
        if not re.fullmatch(TOKEN_PATTERN, token):
            raise RefusalError(Reason.INVALID_TOKEN, "what was sent is not a token")
        key = hashlib.sha256(token.encode()).digest()
        review = self._known(key, source)
        if review is None:
            async with self._slots:
                review = self._known(key, source) or await self._review(token, key, source)
        if review.refusal:
            raise RefusalError(*review.refusal)
        return review.node

    def _known(self, key: bytes, source: str | None) -> Review | None:
        now_s = time.monotonic()
        if (kept := self._reviews.get(key)) and now_s < kept[0] + self._remember_s:
            return kept[1]
        if source and not self._failures[source].has(now_s):
            return Review(refusal=(Reason.OVERLOADED, "too many bad tokens from this address", ""))
        return None

    async def _review(self, token: str, key: bytes, source: str | None) -> Review:
        # The address pays for a review that it hangs up on too, or that would be a free flood.
        failed = True
        try:
            await asyncio.sleep(self._pace.borrow(1, time.monotonic()))
            self._metrics.token_reviews.inc()
            body = {
                "apiVersion": "authentication.k8s.io/v1",
                "kind": "TokenReview",
                "spec": {"token": token, "audiences": [self._audience]},
            }
            answer = await self._kube.request("POST", _PATH, body)
            status = answer.get("status") or {}
            status["error"] = str(status.get("error", "")).replace(token, "[token]")
            review = judge(status, self._user, self._audience)
            failed = review.refusal is not None
        except ApiError as error:
            failed = False
            message = "the operator cannot have the token reviewed: see its log"
            detail = str(error).replace(token, "[token]")
            return Review(refusal=(Reason.REVIEW_FAILED, message, detail))
        finally:
            if failed and source is not None:
                self._failures[source].borrow(1, time.monotonic())
        self._reviews.pop(key, None)
        self._reviews[key] = time.monotonic(), review
        if len(self._reviews) > _MAX_REMEMBERED:
            self._reviews.popitem(last=False)
        return review
