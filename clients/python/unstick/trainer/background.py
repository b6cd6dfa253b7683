"""Runs a call beside the trainer's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from unstick._pinned import queued_so_far, this_thread

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    # Reads and writes must come after the work that the caller has queued. They must not wait for
    # what it queues later, which may be a collective with a rank that is waiting for this call.
    queued = queued_so_far()
    gpu = torch.cuda.current_device() if queued else None

    def run() -> None:
        try:
            this_thread.handed_over = queued
            if gpu is not None:
                torch.cuda.set_device(
                    gpu
                )  # A new thread's is 0, where every rank would get a context.
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="unstick-trainer").start()
    return future
