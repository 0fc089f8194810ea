"""A standby passes a redemption on to the leader, whose certificate it checks, and streams back."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
from aiohttp import web

from fleetprof.api.profile_request import SECRET_HEADER, Denial
from fleetprof.daemon.address import Address
from fleetprof_operator.channel.tls.renewal import CertificateRenewer
from fleetprof_operator.fetch.audit import DeniedError
from fleetprof_operator.fetch.relay import FETCH_TIMEOUT_S, STALL_S
from fleetprof_operator.fetch.tls import client_context

FORWARDED_HEADER = "Fleetprof-Forwarded"
"""Two standbys that each take the other for the leader must not pass a request to and fro."""
CLIENT_HEADER = "X-Forwarded-For"
_TIMEOUT = aiohttp.ClientTimeout(total=FETCH_TIMEOUT_S + STALL_S, connect=5, sock_read=STALL_S)


async def forward(
    request: web.BaseRequest,
    leader: Address,
    renewer: CertificateRenewer,
    trust: Callable[[], None],
) -> web.StreamResponse:
    """Raises DeniedError where the leader can't be reached."""
    headers = {
        SECRET_HEADER: request.headers[SECRET_HEADER],
        FORWARDED_HEADER: "true",
        CLIENT_HEADER: ascii(request.headers.get(CLIENT_HEADER) or request.remote)[1:-1],
    }
    response = web.StreamResponse()
    response.force_close()
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.post(
                f"https://{leader}{request.path}",
                headers=headers,
                ssl=client_context(renewer.trusted()),
                server_hostname=renewer.name,
                allow_redirects=False,
            ) as answer,
        ):
            if answer.status == HTTPStatus.OK:
                trust()
            response.set_status(answer.status)
            response.content_type = answer.content_type
            await response.prepare(request)
            async for data in answer.content.iter_any():
                async with asyncio.timeout(STALL_S):
                    await response.write(data)
    except (aiohttp.ClientError, OSError) as error:
        # Once the reply has begun, its reader misses the end mark.
        if not response.prepared:
            message = "the operator's standby cannot reach its leader"
            raise DeniedError(Denial.UNAVAILABLE, message, f"{leader}: {error}") from error
    return response
