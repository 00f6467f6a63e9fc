"""The key that a cluster's clients and workers share: a PEM file with a private key and its certificate."""

import datetime
import os
import ssl
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.base.cache import cached_property
from plait.base.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound

Location = str | os.PathLike[str]

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_ALGORITHM = "ES256"


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of a library that Plait does not always install."""
    try:
        yield
    except ImportError as error:
        raise FailedPrecondition(f'{error}; in Plait\'s folder, run pip install ".[{extra}]"') from None


class Key:
    """Each side shows the file's first certificate, and trusts only what the file's certificates have signed."""

    def __init__(self, path: Location) -> None:
        _require_path(path)
        try:
            mode = os.stat(path).st_mode
            self._pem = Path(path).read_bytes() if stat.S_ISREG(mode) else b""
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"there is no key file {path}; `plait keygen` makes one") from None
        except OSError as error:
            raise FailedPrecondition(f"cannot read the key {path}: {error.strerror}") from None
        if not stat.S_ISREG(mode):
            raise InvalidArgument(f"{path} is not a key file")
        if mode & stat.S_IRWXO:
            raise FailedPrecondition(f"every user of this machine has access to the key {path}; run chmod 600 on it")
        self.client, self.server = (_context(kind, path) for kind in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
        self.server.num_tickets = 0

    @classmethod
    def from_pem(cls, pem: bytes) -> "Key":
        with tempfile.NamedTemporaryFile(suffix=".pem") as file:  # `ssl` loads keys only from files
            file.write(pem)
            file.flush()
            return cls(file.name)

    def token(self, seconds: float) -> str:
        """A bearer token for the metrics of this cluster's workers."""
        with needing("cluster"):
            import jwt

        if not 0 < seconds <= _LIFETIME.total_seconds():
            raise InvalidArgument(f"a token lasts for more than 0 seconds and at most ten years, not {seconds}")
        private, audience = self._signer
        return jwt.encode({"aud": audience, "exp": int(time.time() + seconds)}, private, _ALGORITHM)

    def accepts(self, token: str) -> bool:
        with needing("cluster"):
            import jwt

        private, audience = self._signer
        try:
            jwt.decode(token, private.public_key(), [_ALGORITHM], audience=audience, options={"require": ["exp"]})
        except jwt.InvalidTokenError:
            return False
        return True

    @cached_property
    def _signer(self) -> tuple[Any, str]:
        with needing("cluster"):
            from cryptography import x509
            from cryptography.hazmat.primitives import hashes, serialization

        audience = "plait:" + x509.load_pem_x509_certificate(self._pem).fingerprint(hashes.SHA256()).hex()
        return serialization.load_pem_private_key(self._pem, None), audience


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"a key is the path of a file, not a {type(path).__name__}")


def _context(protocol: Any, path: Location) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(path, password=b"")
        context.load_verify_locations(path)
    except ssl.SSLError as error:
        raise InvalidArgument(f"{path} does not hold a private key and its certificate: {error}") from None
    return context


class Identity:
    """A new private key. It can vouch for others, or ask one of them to vouch for it, without leaving its process."""

    def __init__(self) -> None:
        with needing("cluster"):
            from cryptography import x509
            from cryptography.hazmat.primitives.asymmetric import ec

        self._private = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"plait-{os.urandom(8).hex()}")])
        self.certificate = self._certify(self._name, self._private.public_key(), is_authority=True)

    def pem(self, certificates: bytes | None = None) -> bytes:
        """The contents of a key file, with the certificates that `sign` gave, or else with its own."""
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        private = self._private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return private + (certificates or self.certificate)

    def request(self) -> bytes:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        request = x509.CertificateSigningRequestBuilder(self._name).sign(self._private, hashes.SHA256())
        return request.public_bytes(serialization.Encoding.PEM)

    def sign(self, request: bytes) -> bytes:
        from cryptography import x509

        asked = x509.load_pem_x509_csr(request)
        if not asked.is_signature_valid:
            raise InvalidArgument("a signing request was not made by the key that it names")
        return self._certify(asked.subject, asked.public_key(), is_authority=False) + self.certificate

    def _certify(self, subject: Any, public: Any, is_authority: bool) -> bytes:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            self._name, subject, public, x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFETIME
        ).add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        return builder.sign(self._private, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def keygen(path: Location) -> None:
    """Write a new key, good for ten years, to a file that only its owner can read. It never replaces a file."""
    write(path, Identity().pem())


def write(path: Location, pem: bytes) -> None:
    _require_path(path)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise AlreadyExists(f"{path} exists, and a key never replaces a file") from None
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else FailedPrecondition
        raise kind(f"cannot write the key {path}: {error.strerror}") from None
    with open(descriptor, "wb") as file:
        file.write(pem)
