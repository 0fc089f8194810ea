"""Answers each call to the fetch port, or on a standby passes it on to the leader."""

import re

from aiohttp import web

from fleetprof.api import reply
from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.profile_request import REDEEM_PATH, SECRET_HEADER, Denial
from fleetprof.daemon.address import Address
from fleetprof.kube.errors import ApiError
from fleetprof_operator.channel.bounds import MAX_PATH, clip
from fleetprof_operator.channel.refusals import RefusalError
from fleetprof_operator.channel.tls.renewal import CertificateRenewer
from fleetprof_operator.channel.uploads import Uploads
from fleetprof_operator.fetch.audit import STATUSES, Audit, DeniedError, Fields
from fleetprof_operator.fetch.forwarding import CLIENT_HEADER, FORWARDED_HEADER, forward
from fleetprof_operator.fetch.listener import Listener
from fleetprof_operator.fetch.redemption import Redeemer
from fleetprof_operator.fetch.relay import CutError
from fleetprof_operator.fetch.requests import unknown
from fleetprof_operator.fetch.tls import Serving
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.options import FetchOptions
from fleetprof_operator.state.fleet import Fleet

_PATH = re.compile(REDEEM_PATH.format(namespace="([^/]+)", name="([^/]+)"))
_SECRET = re.compile("[!-~]{32,256}")


class FetchService:
    def __init__(
        self,
        options: FetchOptions,
        uploads: Uploads,
        renewer: CertificateRenewer | None,
        audit: Audit,
    ) -> None:
        self._options = options
        self._uploads = uploads
        self._renewer = renewer
        self._audit = audit
        self._redeemer: Redeemer | None = None
        self.listener = Listener(options.listen, Serving(renewer), self._answer, audit)

    async def lead(self, kube: Kube, fleet: Fleet) -> None:
        """For a term, once its first lists are complete."""
        redeemer = Redeemer(self._options, kube, fleet, self._uploads, self._audit)
        await redeemer.departure_writer.save()
        self._redeemer = redeemer
        try:
            await redeemer.run()
        finally:
            self._redeemer = None

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        who: Fields = {"peer": request.remote}
        if client := request.headers.get(CLIENT_HEADER):
            who["forwarded_for"] = clip(client, MAX_PATH)
        try:
            return await self._route(request, who)
        except DeniedError as error:
            denial = error
        except ApiError as error:
            message = "the operator cannot check the request with the API server: see its log"
            denial = DeniedError(Denial.UNAVAILABLE, message, str(error))
        self._audit.refused(who, denial)
        code = STATUSES[denial.reason]
        status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code}
        return web.json_response(
            status | {"reason": denial.reason, "message": str(denial)}, status=code
        )

    async def _route(self, request: web.BaseRequest, who: Fields) -> web.StreamResponse:
        namespace, name = _named_in(request)
        who["request"] = f"{namespace}/{name}"
        if not _SECRET.fullmatch(secret := request.headers.get(SECRET_HEADER, "")):
            raise unknown(f"{SECRET_HEADER} does not hold 32 to 256 characters")
        nobody = DeniedError(Denial.UNAVAILABLE, "no replica of the operator leads just now")
        try:
            fleet = self._uploads.admission.leading()
        except RefusalError as standby:
            if not (standby.leader and self._renewer) or FORWARDED_HEADER in request.headers:
                raise nobody from None
            leader = Address(standby.leader.host, self.listener.address.port)
            return await forward(
                request, leader, self._renewer, lambda: self.listener.trust(request)
            )
        if (redeemer := self._redeemer) is None or redeemer.fleet is not fleet:
            raise nobody
        pending = await redeemer.requests.find(namespace, name, secret)
        who |= pending.fields
        self.listener.trust(request)
        response = web.StreamResponse(
            headers={"Content-Type": reply.CONTENT_TYPE, "Cache-Control": "no-store"}
        )
        response.force_close()

        async def write(data: bytes) -> None:
            # Or every node would be called missing, when the next leader can reach them all.
            if self._uploads.admission.fleet is not fleet:
                raise CutError
            await response.prepare(request)
            await response.write(data)

        await redeemer.serve(pending, who, write)
        return response


def _named_in(request: web.BaseRequest) -> tuple[str, str]:
    try:
        if request.method == "POST" and (found := _PATH.fullmatch(request.path)):
            return NAMESPACE_NAME.check(found[1]), OBJECT_NAME.check(found[2])
    except ValueError:
        pass
    raise unknown("the call is not a POST to a request's path")
