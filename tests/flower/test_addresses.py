"""Reading HOST:PORT."""

import pytest

from hushgrad.errors import SettingError
from hushgrad.flower.addresses import Address


@pytest.mark.parametrize("text", ["hub", "hub:", ":1", "hub:x", "hub:70000", "https://hub:1", "a@hub:1", "hub:1/x"])
def test_an_address_is_a_host_and_a_port(text):
    assert str(Address.parse("[::1]:8443")) == "[::1]:8443"
    with pytest.raises(SettingError, match="HOST:PORT"):
        Address.parse(text)
