"""Where a coordinator listens."""

from typing import NamedTuple
from urllib.parse import urlsplit

from hushgrad.errors import SettingError

_ALL_INTERFACES = ("0.0.0.0", "::")
ENROLMENT_PATH = "/hushgrad/enrolment"
"""Where invited parties apply, beside Flower's Fleet API."""


class Address(NamedTuple):
    """A host's name or IP address, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Return the address written as HOST:PORT, with an IPv6 host in brackets, or raise a SettingError."""
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port is not None and parts.netloc == text and parts.username is None:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise SettingError(f"{text!r} is not an address. Give HOST:PORT, such as hub.example.org:8443 or [::1]:8443.")

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach the address."""
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    @property
    def is_wildcard(self) -> bool:
        """Whether the host stands for every network interface, so that nobody can connect to it by that name."""
        return self.host in _ALL_INTERFACES

    def to_listen_at(self) -> "Address":
        """Return where to listen so as to be reached at this address, which may be a router's."""
        if self.is_loopback:
            return self
        ipv4, ipv6 = _ALL_INTERFACES
        return self._replace(host=ipv6 if ":" in self.host else ipv4)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
