"""What Unstick raises. Each message names the cause."""


class UnstickError(Exception):
    """The base of all Unstick's errors."""


class RefusedError(UnstickError, ValueError):
    """Bad input: a NaN, a gap, a changed manifest, a tensor that does not fit."""


class NotFoundError(UnstickError, LookupError):
    """The run has no versions, or that version's weights are gone."""


class DeadlineError(UnstickError, TimeoutError):
    """A wait or a lease ran out."""


class ShutOutError(UnstickError):
    """A newer launch of publishers has taken over the run."""


class UnavailableError(UnstickError, ConnectionError):
    """No sidecar or coordinator answers. The next call connects again."""


class DeniedError(UnstickError, PermissionError):
    """The token is missing or not known, or lacks the scope."""


class WrongWeightsError(UnstickError):
    """The loaded tensors do not have the version's digests."""


class ExhaustedError(UnstickError):
    """The memory budget, the disk, the places for clients or the process's descriptors ran out."""


class UnstickWarning(UserWarning):
    """Something that is allowed, but may not be what was meant."""


_BY_GRPC_CODE: dict[int, type[UnstickError]] = {
    3: RefusedError,
    4: DeadlineError,
    5: NotFoundError,
    7: DeniedError,
    8: ExhaustedError,
    9: RefusedError,
    10: ShutOutError,
    14: UnavailableError,
    15: WrongWeightsError,
    16: DeniedError,
}


def from_code(code: int, message: str) -> UnstickError:
    """The error for a gRPC status code."""
    return _BY_GRPC_CODE.get(code, UnstickError)(message)


def is_unavailable(code: int) -> bool:
    return _BY_GRPC_CODE.get(code) is UnavailableError
