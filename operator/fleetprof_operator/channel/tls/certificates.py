"""Makes and reads certificates. Nothing here reads a clock or the cluster."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
"""When every certificate starts. A real start would guard nothing, and fail a slow clock."""
_PEM = serialization.Encoding.PEM


class Pair(NamedTuple):
    """A certificate, any intermediates after it, and its key."""

    chain: tuple[x509.Certificate, ...]
    key: PrivateKeyTypes

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc

    @property
    def key_pem(self) -> bytes:
        form = serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(_PEM, form, serialization.NoEncryption())


def to_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def read_certificates(pem: bytes) -> tuple[x509.Certificate, ...]:
    """Empty where the text is not a list of certificates."""
    try:
        return tuple(x509.load_pem_x509_certificates(pem))
    except (ValueError, x509.InvalidVersion):
        return ()


def read_pair(chain_pem: bytes, key_pem: bytes) -> Pair:
    """Raises ValueError, with a message that quotes neither."""
    if not (chain := read_certificates(chain_pem)):
        raise ValueError("the certificate is missing, or not PEM")
    try:
        key = serialization.load_pem_private_key(key_pem, password=None)
        matches = key.public_key() == chain[0].public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("the key is missing, encrypted, or not PEM") from None
    if not matches:
        raise ValueError("the key does not belong to the certificate")
    return Pair(chain, key)


def is_trusted(pair: Pair, authorities: Iterable[x509.Certificate]) -> bool:
    """Whether the chain leads to one of these."""
    trusted = tuple(authorities)
    for certificate, issuer in zip(pair.chain, (*pair.chain[1:], None), strict=True):
        if certificate in trusted or any(_signed(certificate, by) for by in trusted):
            return True
        if issuer is None or not _signed(certificate, issuer):
            break
    return False


def _signed(certificate: x509.Certificate, by: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(by)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def is_for(certificate: x509.Certificate, name: str) -> bool:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (x509.ExtensionNotFound, x509.DuplicateExtension, ValueError):
        return False
    wanted = (name, f"*.{name.partition('.')[2]}")
    return any(found.lower() in wanted for found in names.get_values_for_type(x509.DNSName))


def make_authority(expires: datetime) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    # Two CAs of one name in a bundle would leave a verifier to guess.
    name = _name(f"fleetprof CA {secrets.token_hex(6)}")
    builder = (
        _builder(name, name, key, expires)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(signs_certificates=True), critical=True)
    )
    return Pair((builder.sign(key, hashes.SHA256()),), key)


def make_serving(authority: Pair, name: str, expires: datetime) -> Pair:
    signer = authority.key
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise ValueError("the CA's key is not an elliptic-curve key")
    key = ec.generate_private_key(ec.SECP256R1())
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    builder = (
        _builder(_name("fleetprof operator"), authority.certificate.subject, key, expires)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(issuer, critical=False)
    )
    return Pair((builder.sign(signer, hashes.SHA256()),), key)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, expires: datetime
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_LONG_AGO)
        .not_valid_after(expires)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
