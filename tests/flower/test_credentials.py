"""The coordinator's certificate and the sites' keys."""

import stat

import pytest

from hushgrad.errors import DataError, OutputError
from hushgrad.flower import credentials


def test_keys_are_owner_only_never_replaced_unasked_and_never_shared(tmp_path):
    credentials.write_certificate(tmp_path, ["hub.example.org", "::1"])
    public = credentials.write_site_key(tmp_path)
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("tls.key", "node.key")} == {0o600}
    with pytest.raises(OutputError, match="already exists"):
        credentials.write_site_key(tmp_path)
    with pytest.raises(DataError, match=r"no \.pub file"):
        credentials.read_admitted(tmp_path / "sites")
    for name in ("a.pub", "b.pub"):
        (tmp_path / "sites" / name).write_bytes(public.read_bytes())
    with pytest.raises(DataError, match="repeats another key"):
        credentials.read_admitted(tmp_path / "sites")
    with pytest.raises(DataError, match="not the private key"):
        credentials.check_certificate(tmp_path / "tls.crt", tmp_path / "node.key")
