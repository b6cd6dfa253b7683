"""What a client shows to a server over TCP, and what it trusts of one."""

import ipaddress
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from unstick.errors import RefusedError

_log = logging.getLogger(__name__)
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,1024}")


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """What is left out comes from the environment. A Unix socket uses none of it.

    Args:
        token: Default: UNSTICK_TOKEN.
        token_file: Holds the token. It wins, and is read again for each call. Default:
            UNSTICK_TOKEN_FILE.
        tls_ca: A PEM file of the authorities to trust, which turns TLS on. Default: UNSTICK_TLS_CA.
        insecure: Lets a token leave this host without TLS. Default: UNSTICK_INSECURE.
    """

    token: str | None = field(default=None, repr=False)
    token_file: str | os.PathLike[str] | None = None
    tls_ca: str | os.PathLike[str] | None = None
    insecure: bool = False


class Passport:
    """Credentials, read and checked for one address. The rules are those of the command line."""

    def __init__(self, address: str, given: Credentials | None) -> None:
        if not isinstance(given, Credentials | None):
            raise RefusedError("credentials must be an unstick.Credentials")
        self.authorities: bytes | None = None
        self._token = ""
        self._token_file: Path | None = None
        self._problem = ""
        if address.startswith("unix:"):
            return
        given = given or Credentials()
        token, token_file = given.token, given.token_file
        if not token and not token_file:
            token, token_file = os.getenv("UNSTICK_TOKEN"), os.getenv("UNSTICK_TOKEN_FILE")
        if token_file:
            self._token_file = Path(token_file).absolute()
            self._token = _token_in(self._token_file)
        elif token:
            self._token = _checked(token)
        if tls_ca := given.tls_ca or os.getenv("UNSTICK_TLS_CA"):
            self.authorities = _read(Path(tls_ca))
            if b"-----BEGIN CERTIFICATE-----" not in self.authorities:
                raise RefusedError(f"{tls_ca} holds no certificate in PEM")
        elif self._token and not (
            _is_loopback(address) or given.insecure or _insecure_by_default()
        ):
            raise RefusedError(
                f"the token would travel to {address} unencrypted: set UNSTICK_TLS_CA, or "
                "UNSTICK_INSECURE=1 if that network is trusted"
            )

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self._token_file is not None:
            self._read_again(self._token_file)
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()

    def _read_again(self, path: Path) -> None:
        try:
            self._token, self._problem = _token_in(path), ""
        except RefusedError as error:
            # Logged, since a filter could make a warning fail a call that would have worked.
            if self._problem != str(error):
                _log.warning("unstick: the earlier token stays in use: %s", error)
            self._problem = str(error)


def _insecure_by_default() -> bool:
    return os.getenv("UNSTICK_INSECURE", "").lower() in ("1", "true", "yes", "on")


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None


def _token_in(path: Path) -> str:
    return _checked(_read(path).decode("latin-1"), f"{path}: ")


def _checked(token: str, place: str = "") -> str:
    if isinstance(token, str) and _TOKEN.fullmatch(token.strip()):
        return token.strip()
    raise RefusedError(f"{place}a token must be 16 to 1024 letters, digits or signs of -._~+/=")
