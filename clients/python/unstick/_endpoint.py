"""What Publisher and Subscriber share: one session, and getting it back when it is lost."""

import abc
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from unstick import _address, _checks, _forking
from unstick._buffers import choose_transport
from unstick._connection import GRACE_SECONDS, Heartbeats, Response, Session, connect_near
from unstick._native import uuid_of
from unstick._shards import Shards
from unstick.credentials import Credentials
from unstick.errors import UnavailableError, UnstickError, UnstickWarning
from unstick.records import Transport
from unstick.v1 import model_pb2

if TYPE_CHECKING:
    from typing_extensions import Self

Result = TypeVar("Result")


class Endpoint(abc.ABC, Generic[Response]):
    _METHOD: ClassVar[str]
    _RESPONSE: type[Response]
    _HEARTBEATS: ClassVar[Heartbeats | None] = None

    def __init__(
        self,
        address: str | None,
        transport: Transport,
        timeout: float,
        connect_timeout: float,
        credentials: Credentials | None,
        gpu: str = "",
    ) -> None:
        self._owner = _forking.OwningProcess()
        self._address = _address.resolve(address)
        self._credentials = credentials
        self._asked_transport = transport
        self._timeout = _checks.seconds("timeout", timeout)
        self._patience = self._timeout + GRACE_SECONDS
        self._connect_timeout = _checks.seconds("connect_timeout", connect_timeout)
        self._lock = threading.Lock()
        self._closed = False
        self._session: Session[Response] | None = None
        self._transport = model_pb2.TRANSPORT_UNSPECIFIED
        self._gpu = gpu  # Whose sidecar it looks for.
        self._forget()
        self._connect()

    @property
    def transport(self) -> Transport:
        """How weights move now: "shared" or "stream"."""
        return "shared" if self._transport == model_pb2.TRANSPORT_SHARED else "stream"

    @property
    def _shares_a_cpu(self) -> bool:
        session = self._session
        return self.transport == "shared" and bool(session and not session.connection.sidecar.gpu)

    def close(self) -> None:
        """Leaves the run. A call in progress in another thread fails.

        In a forked child it does nothing.
        """
        if self._owner.is_another:
            return
        self._closed = True
        self._drop(wait=not self._lock.locked(), goodbye=True)
        with self._lock:
            self._drop(goodbye=True)
            self._forget()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        crashed = isinstance(error, Exception) and not isinstance(error, UnstickError)
        if crashed and not self._owner.is_another:
            self._closed = True
            self._drop(wait=not self._lock.locked())  # A crash is no goodbye.
        self.close()

    @abc.abstractmethod
    def _greet(self, session: Session[Response]) -> None:
        """The first exchange of a session."""

    @abc.abstractmethod
    def _forget(self) -> None:
        """Drops what was registered and mapped in the session."""

    def _drop(self, *, wait: bool = False, goodbye: bool = False) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close(wait=wait, goodbye=goodbye)

    def _check_open(self) -> None:
        if self._closed:
            raise UnstickError(f"this {type(self).__name__} is closed")

    def _connect(self) -> Session[Response]:
        self._check_open()
        connection = connect_near(
            self._address, self._gpu, self._connect_timeout, self._credentials
        )
        session = self._session = Session(
            connection, self._METHOD, self._RESPONSE, self._HEARTBEATS
        )
        try:
            self._check_open()  # Again, since connecting takes time.
            self._transport = choose_transport(connection, self._asked_transport)
            self._greet(session)
        except BaseException:
            self._drop()
            raise
        return session

    def _warn_of_detour(self, session: Session[Response], shards: Shards) -> None:
        gpu, connection = uuid_of(shards.gpu), session.connection
        if shards.gpus and not (gpu == connection.sidecar.gpu != "" and self.transport == "shared"):
            message = (
                f"the tensors do not share a GPU's memory with the sidecar at "
                f"{connection.address}, so the weights pass through host memory"
            )
            warnings.warn(message, UnstickWarning, stacklevel=8)

    def _exchange(self, attempt: Callable[[Session[Response]], Result], gpu: str = "") -> Result:
        """Runs one step or load, and once more on a new session if the old one was lost.

        `gpu` is the UUID of the one that the tensors are on. If that is new, so may the sidecar be.
        """
        self._owner.check(type(self).__name__)  # Before the lock, which may be held for good.
        with self._lock:
            moved, self._gpu = gpu not in ("", self._gpu), gpu or self._gpu
            if (session := self._session) is not None:
                try:
                    if not moved or session.connection.better_address(gpu) is None:
                        return self._guarded(attempt, session)
                    self._drop(wait=True, goodbye=True)
                except UnavailableError:
                    self._drop()
                self._forget()
            return self._guarded(attempt, self._connect())

    def _guarded(
        self, attempt: Callable[[Session[Response]], Result], session: Session[Response]
    ) -> Result:
        try:
            return attempt(session)
        except BaseException:
            # Ctrl-C too: the stream is somewhere in the middle of an exchange.
            self._drop()
            self._forget()
            raise
