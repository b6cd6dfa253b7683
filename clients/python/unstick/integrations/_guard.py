"""Statistics that a framework reports by itself must never stop its training."""

import warnings
from collections.abc import Callable

from unstick.errors import UnstickWarning


class ReportGuard:
    """Runs reports until one fails. It then warns, and runs no more."""

    def __init__(self) -> None:
        self.failed = False

    def run(self, report: Callable[[], object]) -> None:
        if self.failed:
            return
        try:
            report()
        except UnstickWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            self.failed = True
            message = f"this rank reports no more mismatch: {type(error).__name__}: {error}"
            warnings.warn(message, UnstickWarning, stacklevel=3)
