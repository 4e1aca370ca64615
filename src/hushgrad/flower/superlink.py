"""The coordinator's transport: Flower's SuperLink, served over TLS from the coordinator's own process."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Message as FlowerMessage
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from hushgrad.errors import SettingError
from hushgrad.flower.addresses import ENROLMENT_PATH, Address
from hushgrad.flower.credentials import ADMITTED, CERTIFICATE, TLS_KEY, check_certificate, read_admitted
from hushgrad.flower.internals import PULL_HOLD_SECONDS, PULL_PATH, EmbeddedLink, pulling_node
from hushgrad.flower.messages import CHUNK_BYTES, INLINE_HEADER, request_message, unpack_bytes

_MAX_REQUEST_BYTES = CHUNK_BYTES + (1 << 16)
_POLL_SECONDS = 0.5


class SuperLink:
    """Listens at `address`, as a context manager, for the sites that the coordinator's `folder` admits.

    With `admitted`, those keys are let in instead, and any that are given to `admit` later.

    Attributes:
        address: Where it listens. If port 0 was asked for, this has the port that the system chose.
    """

    def __init__(
        self, address: Address, folder: Path, admitted: Sequence[EllipticCurvePublicKey] | None = None
    ) -> None:
        certificate = folder / CERTIFICATE
        key = folder / TLS_KEY
        check_certificate(certificate, key)
        self._link = EmbeddedLink(read_admitted(folder / ADMITTED) if admitted is None else admitted)
        self._gate = FleetGate(self._link)
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._gate,
                ssl_certfile=certificate,
                ssl_keyfile=key,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="critical",
                timeout_keep_alive=60,
                timeout_graceful_shutdown=1,
            )
        )
        listener = _listen(address)
        self.address = address._replace(port=listener.getsockname()[1])
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._gate.stop_holding()
        self._server.should_exit = True
        self._thread.join()

    def admit(self, key: EllipticCurvePublicKey) -> None:
        """Let the node with `key` connect from now on. For any thread."""
        self._link.admit(key)

    def serve_enrolment(self, answer: Callable[[bytes], bytes]) -> None:
        """Give the body of each request for enrolment to `answer`, in another thread, and respond with its result."""
        self._gate.enrolment = answer

    def nodes(self) -> list[int]:
        """Return the ids of the connected nodes, in order."""
        return self._link.online_nodes()

    def exchange(self, requests: Mapping[int, bytes], timeout: float) -> dict[int, bytes]:
        """Send each node its request, and return the answers that come within `timeout` seconds, by node.

        A node that is known to be gone is not waited for.
        """
        deadline = time.monotonic() + timeout
        recipients = {}
        for node, data in requests.items():
            request_id = self._link.send(request_message(node, data, timeout, inline=node in self._gate.takes_inline))
            recipients[request_id] = node
            self._gate.wake(node)
        answers = self._collect(recipients, deadline)
        self._link.discard(set(recipients))
        return answers

    def _collect(self, recipients: Mapping[str, int], deadline: float) -> dict[int, bytes]:
        """Return the answers to the requests whose ids `recipients` maps to their nodes."""
        waiting = set(recipients)
        headers: dict[str, FlowerMessage] = {}
        answers = {}
        while waiting and time.monotonic() < deadline:
            self._link.wait_for_progress(_POLL_SECONDS)
            headers |= self._link.new_replies(waiting - set(headers))
            online = self.nodes()
            for request_id in waiting & set(headers):
                node = recipients[request_id]
                # A malformed reply counts as none.
                with suppress(Exception):
                    reply = self._link.take_reply(headers[request_id])
                    if reply is None and node in online:
                        continue
                    answer = None if reply is None else unpack_bytes(reply)
                    if answer is not None:
                        answers[node] = answer
                waiting.remove(request_id)
        return answers


class FleetGate:
    """An ASGI app that stands between the network and Flower's SuperLink.

    The SuperLink serves its Control and Runtime APIs, which let anyone start an app, on the same port as the nodes'
    Fleet API. The gate lets only Fleet requests of a bounded size through. It also keeps a node's request for messages
    open until there is one (long polling), as a SuperNode that is told of none sleeps for 3 seconds.

    Attributes:
        enrolment: What answers the parties that come with an invitation, if any are invited.
        takes_inline: The nodes that take inline messages, as Hushgrad's own do.
    """

    def __init__(self, link: EmbeddedLink) -> None:
        self._link = link
        self._holding = True
        self.takes_inline: set[int] = set()
        self.enrolment: Callable[[bytes], bytes] | None = None
        self._waiting: dict[int, asyncio.Future[None]] = {}

    def wake(self, node: int) -> None:
        """Have `node` look for messages again, if its request is being held. For any thread."""
        woken = self._waiting.get(node)
        if woken is not None:
            woken.get_loop().call_soon_threadsafe(woken.cancel)

    def stop_holding(self) -> None:
        """Answer every held request now and later ones at once, so that the server can stop. For any thread."""
        self._holding = False
        for node in list(self._waiting):
            self.wake(node)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        enrolment = self.enrolment if scope["path"] == ENROLMENT_PATH else None
        if scope["method"] != "POST" or not (enrolment or scope["path"] in self._link.fleet_paths):
            return await Response(status_code=404)(scope, receive, send)
        body = bytearray()
        with suppress(ClientDisconnect):
            async for chunk in Request(scope, receive).stream():
                body += chunk
                if len(body) > _MAX_REQUEST_BYTES:
                    return await Response(status_code=413)(scope, receive, send)
            if enrolment is not None:
                return await Response(await asyncio.to_thread(enrolment, bytes(body)))(scope, receive, send)
            for part in await self._respond(scope, bytes(body), receive):
                await send(part)

    async def _respond(self, scope: Scope, body: bytes, receive: Receive) -> list[Message]:
        response = await self._forward(scope, body)
        if scope["path"] != PULL_PATH or response[0]["status"] != 200:
            return response
        # The SuperLink has accepted the request, so it does come from this node.
        node = pulling_node(body)
        if INLINE_HEADER in Request(scope).headers:
            self.takes_inline.add(node)
        else:
            self.takes_inline.discard(node)
        if any(part.get("body") for part in response):
            return response
        woken = asyncio.get_running_loop().create_future()
        self._waiting[node] = woken
        closed = asyncio.ensure_future(receive())
        if self._holding and not self._link.has_undelivered(node):
            await asyncio.wait([woken, closed], timeout=PULL_HOLD_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        # Cancelling fails only if `receive` has returned, which it does when the node hangs up.
        hung_up = not closed.cancel()
        if self._waiting.get(node) is not woken:
            # A newer request of the same node has taken this one's place.
            return response
        del self._waiting[node]
        if hung_up:
            self._link.mark_offline(node)
            return response
        return await self._forward(scope, body)

    async def _forward(self, scope: Scope, body: bytes) -> list[Message]:
        request: asyncio.Queue[Message] = asyncio.Queue()
        request.put_nowait({"type": "http.request", "body": body})
        response: list[Message] = []

        async def collect(part: Message) -> None:
            response.append(part)

        await self._link.app({**scope, "state": {}}, request.get, collect)
        return response


def _listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    except OSError as error:
        raise SettingError(f"Cannot listen at {address}: {error.strerror}. Choose another with --listen.") from error
    # Connections inherit this. Without it each small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
