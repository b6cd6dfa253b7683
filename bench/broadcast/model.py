"""The tensors, and the parts of them that an engine wants."""

import math
from typing import Literal, NamedTuple

from harness import MIB
from seeded_trainer import Shapes

_LAYERS = 4


def shapes_of(mebibytes: int) -> Shapes:
    """A Llama of about that size in bf16, whose embedding takes what its layers leave."""
    width = 32 * int(32 * math.sqrt(mebibytes / 96))
    inner, keys = width * 11 // 4, width // 4
    layer: Shapes = {"q": (width, width), "k": (keys, width), "v": (keys, width)}
    layer |= {"o": (width, width), "gate": (inner, width), "up": (inner, width)}
    layer |= {"down": (width, inner), "norm1": (width,), "norm2": (width,)}
    shapes = {f"{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()}
    shapes["norm"] = (width,)
    words = (mebibytes * MIB - bytes_of(shapes)) // (2 * width)
    return shapes | {"embed": (words - words % 2, width)}


def bytes_of(shapes: Shapes) -> int:
    return sum(2 * math.prod(shape) for shape in shapes.values())


class Cut(NamedTuple):
    """All of the model, or one half of each matrix. Vectors are always whole."""

    by: Literal["whole", "rows", "columns", "tensor parallel"] = "whole"
    half: int = 0

    def box(self, name: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
        box = [slice(0, extent) for extent in shape]
        if self.by != "whole" and len(shape) == 2:
            axis = int(self.by == "columns")
            if self.by == "tensor parallel":
                axis = int(name.endswith((".o", ".down")))
            size = shape[axis] // 2
            box[axis] = slice(self.half * size, (self.half + 1) * size)
        return tuple(box)

    def shapes(self, whole: Shapes) -> Shapes:
        return {
            name: tuple(side.stop - side.start for side in self.box(name, shape))
            for name, shape in whole.items()
        }
