"""The coordinator's TLS certificate, and the keys by which it knows its sites."""

import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from hushgrad.errors import DataError, SettingError
from hushgrad.files import check_new_file, replace_bytes

# The files in a party's folder.
NODE_KEY = "node.key"
NODE_PUBLIC_KEY = "node.pub"
TLS_KEY = "tls.key"
CERTIFICATE = "tls.crt"
ADMITTED = "sites"

_VALID_FOR = timedelta(days=825)


def write_site_key(folder: Path, *, overwrite: bool = False) -> Path:
    """Make a key in the OpenSSH formats that Flower's own tools read, and return the file to hand out."""
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"
    return _write_pair(folder / NODE_KEY, private, folder / NODE_PUBLIC_KEY, public, overwrite)


def write_certificate(folder: Path, hosts: Sequence[str], *, overwrite: bool = False) -> Path:
    """Make a self-signed certificate for `hosts`, which can vouch for no other, and return the file to hand out."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Hushgrad coordinator")])
    certificate = (
        x509.CertificateBuilder()
        .issuer_name(name)
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _VALID_FOR)
        .add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    public = certificate.public_bytes(Encoding.PEM)
    written = _write_pair(folder / TLS_KEY, private, folder / CERTIFICATE, public, overwrite)
    (folder / ADMITTED).mkdir(exist_ok=True)
    return written


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        if not (host.isascii() and host.replace(".", "").replace("-", "").isalnum()):
            raise SettingError(f"{host!r} is not a host. Give a DNS name or an IP address, without a port.") from None
        return x509.DNSName(host)


def _write_pair(private_file: Path, private: bytes, public_file: Path, public: bytes, overwrite: bool) -> Path:
    for path in (private_file, public_file):
        check_new_file(path, overwrite=overwrite)
    private_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_bytes(private_file, private, mode=0o600)
    replace_bytes(public_file, public)
    return public_file


def read_site_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return the private key in `path`, by which a SuperNode signs its requests."""
    what = "a site's private key (ECDSA, OpenSSH format, no passphrase)"
    return _read(path, lambda data: serialization.load_ssh_private_key(data, None), ec.EllipticCurvePrivateKey, what)


def read_admitted(folder: Path) -> list[ec.EllipticCurvePublicKey]:
    """Return the sites' public keys, one from each .pub file in `folder`. There must be some, and all different."""
    what = "a site's public key (ECDSA, OpenSSH format)"
    keys = []
    for path in sorted(folder.glob("*.pub")):
        key = _read(path, serialization.load_ssh_public_key, ec.EllipticCurvePublicKey, what)
        if key in keys:
            raise DataError(f"{str(path)!r} repeats another key in its folder. Every site needs a key of its own.")
        keys.append(key)
    if not keys:
        raise DataError(f"{str(folder)!r} holds no .pub file. Copy each site's node.pub into it, as NAME.pub.")
    return keys


def parse_node_key(text: str) -> ec.EllipticCurvePublicKey:
    """Return the public key in the content of a node.pub, or raise a DataError."""
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_public_key(text.encode())
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key
    raise DataError("A node's key must be an ECDSA public key in OpenSSH format.")


def read_certificates(path: Path) -> bytes:
    """Return the certificates in `path` as PEM, without anything else that the file holds."""
    certificates = _read(path, x509.load_pem_x509_certificates, list, "a certificate in PEM format")
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


def check_certificate(certificate: Path, key: Path) -> None:
    """Refuse a certificate that cannot be served with `key`."""
    read_certificates(certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise DataError(
            f"{str(key)!r} is not the private key of {str(certificate)!r}, in PEM format without a passphrase. "
            "`hushgrad keys FOLDER --host HOST` makes a pair."
        ) from error


def _read(path: Path, parse: Callable[[bytes], object], kind: type, what: str) -> Any:
    try:
        parsed = parse(path.read_bytes())
        if isinstance(parsed, kind):
            return parsed
    except OSError as error:
        raise DataError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise DataError(f"{str(path)!r} is not {what}. `hushgrad keys` makes one.")
