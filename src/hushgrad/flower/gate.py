"""What stands between the network and Flower's SuperLink.

The SuperLink serves its Control and Runtime APIs, which let anyone start an app, on the same port as the nodes' Fleet
API. The gate lets only Fleet requests of a bounded size through. It also keeps a node's request for messages open until
there is one, as a SuperNode that is told of none sleeps for 3 seconds.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.superlink.routers.fleet.router import router
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hushgrad.flower.messages import CHUNK_BYTES

_FLEET = {getattr(route, "path", None) for route in router.routes}
_PULL = f"{router.prefix}/pull-messages"
_REQUEST_BYTES = CHUNK_BYTES + (1 << 16)
# A SuperNode gives a request up after 30 seconds.
_HOLD_SECONDS = 25


class Gate:
    """An ASGI app. `due(node)` says whether a node should look now, and `hung_up(node)` that one stopped waiting."""

    def __init__(self, superlink: ASGIApp, due: Callable[[int], bool], hung_up: Callable[[int], object]) -> None:
        self._superlink, self._due, self._hung_up = superlink, due, hung_up
        self._waiting: dict[int, asyncio.Future[None]] = {}

    def wake(self, *nodes: int) -> None:
        """Have these nodes look for messages again. For any thread."""
        for node in nodes:
            if woken := self._waiting.get(node):
                woken.get_loop().call_soon_threadsafe(woken.cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] not in _FLEET:
            return await Response(status_code=404)(scope, receive, send)
        body = bytearray()
        with suppress(ClientDisconnect):
            async for chunk in Request(scope, receive).stream():
                body += chunk
                if len(body) > _REQUEST_BYTES:
                    return await Response(status_code=413)(scope, receive, send)
            for part in await self._respond(scope, bytes(body), receive):
                await send(part)

    async def _respond(self, scope: Scope, body: bytes, receive: Receive) -> list[Message]:
        response = await self._forward(scope, body)
        if scope["path"] != _PULL or response[0]["status"] != 200 or any(part.get("body") for part in response):
            return response
        # The SuperLink has accepted the request, so it does come from this node.
        node = PullMessagesRequest.FromString(body).node.node_id
        self._waiting[node] = woken = asyncio.get_running_loop().create_future()
        closed = asyncio.ensure_future(receive())
        if not self._due(node):
            await asyncio.wait([woken, closed], timeout=_HOLD_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        gone = not closed.cancel()
        if self._waiting.get(node) is not woken:
            return response
        del self._waiting[node]
        if gone:
            self._hung_up(node)
            return response
        return await self._forward(scope, body)

    async def _forward(self, scope: Scope, body: bytes) -> list[Message]:
        request: asyncio.Queue[Message] = asyncio.Queue()
        request.put_nowait({"type": "http.request", "body": body})
        response: list[Message] = []

        async def collect(part: Message) -> None:
            response.append(part)

        await self._superlink({**scope, "state": {}}, request.get, collect)
        return response
