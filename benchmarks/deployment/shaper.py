"""Slow, lossy links between network namespaces, for a kernel without netem. Linux only, as root.

Each link is two veth pairs that end in a namespace of their own. A process there copies Ethernet frames from one pair
to the other, late, at a limited rate, and not all of them. So both ends' TCP meets real delay and real loss.
"""

import array
import fcntl
import heapq
import itertools
import random
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

HUB_ADDRESS = "10.77.0.1"
_ALL_PROTOCOLS = 0x0003
_ETHTOOL_IOCTL = 0x8946
_SET_TX_CHECKSUM = 0x17
_MAX_QUEUE_SECONDS = 0.25


def within(namespace: str, *command: object) -> list[str]:
    """Return `command` as it is run in `namespace`."""
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def shaped_star(
    hub: str, sites: Sequence[str], *, delay: float, rate: float, loss: float
) -> Iterator[subprocess.Popen[str]]:
    """Make the namespaces `hub` and `sites`, link each site to the hub, and yield the process that shapes the links.

    `delay` is in seconds and `rate` in bits a second, and they and `loss` hold in each direction. Writing the line
    "NUMBER SECONDS" to the process cuts that site's link for so long. Everything is removed afterwards.
    """
    wire = f"{hub}-wire"
    with ExitStack() as stack:
        for namespace in (hub, wire, *sites):
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns delete {namespace}")
            _ip(f"-n {namespace} link set lo up")
        _ip(f"-n {hub} address add {HUB_ADDRESS}/32 dev lo")
        for number, site in enumerate(sites):
            for namespace, end, host in ((hub, "hub", 1), (site, "site", 2)):
                _ip(f"-n {namespace} link add link{number} type veth peer name {end}{number} netns {wire}")
                _ip(f"-n {namespace} address add 10.77.{number + 1}.{host}/24 dev link{number}")
                _ip(f"-n {namespace} link set link{number} up")
                _ip(f"-n {wire} link set {end}{number} up promisc on")
                subprocess.run(within(namespace, sys.executable, __file__, "whole-frames", f"link{number}"), check=True)
            _ip(f"-n {site} route add {HUB_ADDRESS} via 10.77.{number + 1}.1")
        command = within(wire, sys.executable, __file__, "relay", len(sites), delay, rate, loss)
        yield stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1))


def _send_whole_frames(interface: str) -> None:
    """Turn checksum offloading off, and with it segmentation, which would leave frames that cannot be copied."""
    setting = array.array("I", [_SET_TX_CHECKSUM, 0])
    with socket.socket() as control:
        fcntl.ioctl(control, _ETHTOOL_IOCTL, struct.pack("16sP16x", interface.encode(), setting.buffer_info()[0]))


def _relay(links: int, delay: float, rate: float, loss: float) -> None:
    """Copy frames across each link until standard input closes."""
    routes: dict[socket.socket, tuple[int, socket.socket]] = {}
    for number in range(links):
        hub, site = (socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) for _ in range(2))
        hub.bind((f"hub{number}", 0))
        site.bind((f"site{number}", 0))
        routes |= {hub: (number, site), site: (number, hub)}
    busy_until = dict.fromkeys(routes, 0.0)
    cut_until = [0.0] * links
    in_flight: list[tuple[float, int, socket.socket, bytes]] = []
    order = itertools.count()
    while True:
        timeout = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        readable, _, _ = select.select([sys.stdin, *routes], [], [], timeout)
        now = time.monotonic()
        for source in readable:
            if source is sys.stdin:
                line = sys.stdin.readline().split()
                if not line:
                    return
                cut_until[int(line[0])] = now + float(line[1])
                continue
            frame, (_, _, direction, _, _) = source.recvfrom(1 << 16)
            number, target = routes[source]
            is_lost = now < cut_until[number] or random.random() < loss
            if direction == socket.PACKET_OUTGOING or is_lost or busy_until[target] > now + _MAX_QUEUE_SECONDS:
                continue
            busy_until[target] = max(now, busy_until[target]) + 8 * len(frame) / rate
            heapq.heappush(in_flight, (busy_until[target] + delay, next(order), target, frame))
        while in_flight and in_flight[0][0] <= now:
            _, _, target, frame = heapq.heappop(in_flight)
            target.send(frame)


if __name__ == "__main__":
    if sys.argv[1] == "relay":
        _relay(int(sys.argv[2]), *map(float, sys.argv[3:]))
    else:
        _send_whole_frames(sys.argv[2])
