"""Where a coordinator listens."""

from typing import NamedTuple
from urllib.parse import urlsplit

from hushgrad.errors import SettingError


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

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
