"""On the CPU, moves a model's masters to memory where the sidecar reads them with no copy."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Sequence

import torch

from unstick._memory_file import MemoryFile, file_for, shared_files
from unstick.errors import ExhaustedError
from unstick.trainer.pieces import Piece

# What travels unrounded is copied there at each step, so it must be a small part.
_MOST_COPIED = 1 / 8

_in_use: "weakref.WeakSet[MastersInPlace]" = weakref.WeakSet()


def can_move(pieces: Sequence[Piece]) -> bool:
    """Whether nothing could tell. Every PyTorch view of a storage follows it."""
    uses_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if uses_gpu or not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        return False
    rounded = [piece.master for piece in pieces if _is_rounded(piece)]
    copied = sum(piece.master.nbytes for piece in pieces if not _is_rounded(piece))
    return copied < _MOST_COPIED * sum(master.nbytes for master in rounded) and all(
        # One that is not resizable is somebody else's memory, or NumPy has its address.
        master.is_cpu
        and master.is_contiguous()
        and master.untyped_storage().resizable()
        and not master.is_shared()  # type: ignore[no-untyped-call]
        for master in rounded
    )


class MastersInPlace:
    """It ends by itself, with the masters in ordinary memory, once that is no longer safe."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._thread = threading.current_thread()
        self._file: MemoryFile | None = None
        self._slots: dict[str, torch.Tensor] = {}
        if not can_move(pieces):
            return
        storages = [piece.master.untyped_storage() for piece in pieces if _is_rounded(piece)]
        storages = list({storage.data_ptr(): storage for storage in storages}.values())
        copied = {p.name: p.master for p in pieces if not _is_rounded(p) and p.master.numel()}
        sizes = [one.nbytes() for one in storages] + [one.nbytes for one in copied.values()]
        try:
            self._file, offsets = file_for(sizes)
        except ExhaustedError:  # It needs room for them twice, for a moment.
            return
        rooms = (
            torch.frombuffer(self._file, dtype=torch.uint8, count=size, offset=offset)
            for size, offset in zip(sizes, offsets, strict=True)
        )
        for storage in storages:
            storage._swap_data_ptr_(next(rooms).untyped_storage().copy_(storage))  # type: ignore[attr-defined]
        with torch.inference_mode(False):
            for name, master in copied.items():
                self._slots[name] = next(rooms).view(master.dtype).view(master.shape)
        _in_use.add(self)

    def place(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """What to publish. The last publish must have ended."""
        if self._file not in shared_files or not all(map(self._has_room_for, pieces)):
            self.end()
            return pieces
        return [
            dataclasses.replace(piece, master=self._slots[piece.name].copy_(piece.master))
            if piece.master.numel() and not _is_rounded(piece)
            else piece
            for piece in pieces
        ]

    def stop_sharing(self) -> None:
        """Every address stays valid, and a publish that is under way still reads the file."""
        if self._file is not None and self._file in shared_files:
            self._file.make_private(may_be_written=threading.current_thread() is not self._thread)

    def end(self) -> None:
        """The last publish must have ended."""
        self.stop_sharing()
        if self._file is not None:
            self._file.close_descriptor()
        self._file, self._slots = None, {}

    def _holds(self, address: int) -> bool:
        return self._file is not None and 0 <= address - self._file.address < len(self._file)

    def _has_room_for(self, piece: Piece) -> bool:
        master = piece.master
        if _is_rounded(piece):
            return self._holds(master.data_ptr()) and master.is_contiguous()
        slot = self._slots.get(piece.name)
        return not master.numel() or (
            slot is not None and (slot.dtype, slot.shape) == (master.dtype, master.shape)
        )


def _is_rounded(piece: Piece) -> bool:
    return piece.forward is not None and piece.master.numel() > 0


def _before_fork() -> None:
    """A child must get a snapshot of the masters, and not the masters."""
    for masters in list(_in_use):
        masters.stop_sharing()


os.register_at_fork(before=_before_fork)
