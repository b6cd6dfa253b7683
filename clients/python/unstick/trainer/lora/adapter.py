"""`lora="adapter"`: only the adapter is a version, and the run says which base it belongs to."""

import copy
import json
from dataclasses import replace

from unstick._model_files import read_files
from unstick.errors import RefusedError
from unstick.kernels import digests
from unstick.layout import completed
from unstick.trainer import pretrained, whole_tensors
from unstick.trainer.lora import names
from unstick.trainer.lora.base_digests import checkpoint_digests
from unstick.trainer.lora.peft_model import Lora
from unstick.trainer.lora.wrapping import LoraSetup, cast_to_nearest
from unstick.trainer.marks import mark_of_values
from unstick.trainer.model import ModelSetup
from unstick.trainer.options import Options
from unstick.trainer.pieces import Piece, Rounding, some, without_wrappers
from unstick.trainer.ranks import Ranks

_BASE_FILE = "unstick_base.json"


def is_served(name: str) -> bool:
    return name.startswith(names.PREFIX)


class AdapterSetup(LoraSetup):
    def __init__(self, inner: ModelSetup, lora: Lora, rounding: Rounding) -> None:
        super().__init__(inner, lora, rounding)
        if strays := [n for n, p in inner.parameters() if p.requires_grad and not is_served(n)]:
            raise RefusedError(
                f"{some(strays)}: trained, but no part of the adapter, so engines would not get "
                'it. Freeze it, list its module in modules_to_save, or use lora="merged"'
            )
        if _lacks_resized_embeddings(lora):
            raise RefusedError(
                "the embeddings were resized, so the adapter would not fit its base's checkpoint: "
                'save the resized base and load that, or use modules_to_save or lora="merged"'
            )
        self._scalings = lora.scalings()
        self._rest_mark: object = None
        self._base_digests: dict[str, int] | None = None

    def pieces(self) -> list[Piece]:
        return [piece for piece in self._inner.pieces() if is_served(piece.name)]

    def derive(self) -> None:
        """The base is cast as an engine casts it, and only again if it may have changed."""
        if self._lora.scalings() != self._scalings:
            raise RefusedError("the adapter's scaling has changed since attach")
        rest = [piece for piece in self._inner.pieces() if not is_served(piece.name)]
        if _mark_of(rest) == self._rest_mark:
            return
        base = [piece for piece in rest if names.adapter_of(piece.name) is None]
        cast_to_nearest(base)
        self._fill_as_at_first(piece for piece in rest if names.adapter_of(piece.name))
        now = dict(zip((p.name for p in base), digests([p.served for p in base]), strict=True))
        first = self._base_digests = self._base_digests or now
        if changed := [name for name in now if now[name] != first.get(name)]:
            raise RefusedError(
                f"the base has changed since attach, in {some(changed)}, and engines get only the "
                'adapter: load the base before attach, or use lora="merged"'
            )
        self._rest_mark = _mark_of(rest)

    def described(self, options: Options, ranks: Ranks) -> Options:
        """Collective. With the files of an adapter's folder."""
        with ranks.together():
            self.derive()
        base = self._base_pieces()
        entries = whole_tensors.entries_of(base, ranks)
        with ranks.together():
            options, _ = pretrained.describe(
                self._lora.model.get_base_model(),
                entries,
                options,
                self._rounding.dtype,
                with_files=ranks.rank == 0,
            )
        layout = completed(options.layout or (), (entry.unchanged for entry in entries))
        numbers = checkpoint_digests(base, layout, ranks)
        if ranks.rank != 0:
            return replace(options, layout=[])
        dtypes = {name: entry.dtype for entry in entries for name in entry.names}
        tensors = {
            saved.name: {
                "shape": saved.final_shape,
                "dtype": str(dtypes[saved.parts[0].tensor]).removeprefix("torch."),
                "digest": f"{numbers[saved.name]:032x}",
            }
            for saved in layout
        }
        record = {"format": 1, "tensors": tensors}
        record |= {"quantized": True} if self._lora.quantized else {}
        config = copy.deepcopy(self._lora.model.peft_config[self._lora.trained])
        config.inference_mode = True
        for name, value in vars(config).items():
            if isinstance(value, set):  # Its order would differ from launch to launch.
                setattr(config, name, sorted(value))
        files = {} if options.files is None else dict(read_files(options.files))
        files.pop("config.json", None)  # transformers would take the folder for a whole model's.
        files |= {**read_files(config), _BASE_FILE: json.dumps(record).encode()}
        return replace(options, files=files, layout=[])

    def _base_pieces(self) -> list[Piece]:
        quantized = {
            names.in_base(without_wrappers(f"{path}.")).removesuffix(".")
            for path, module in self._lora.model.named_modules()
            if module in self._lora.quantized
        }
        return [
            piece
            for piece in self._inner.pieces()
            if not (is_served(piece.name) or names.adapter_of(piece.name))
            and piece.name.rpartition(".")[0] not in quantized
        ]


def _lacks_resized_embeddings(lora: Lora) -> bool:
    base = pretrained.pretrained_in(lora.model.get_base_model())
    origin = None if base is None else pretrained.origin_of(base)
    if origin is None or not (origin / "config.json").exists():
        return False
    sizes = (
        getattr(config.get_text_config(), "vocab_size", None)
        for config in (base.config, type(base.config).from_pretrained(origin))
    )
    return len(set(sizes)) > 1 and not hasattr(base.get_input_embeddings(), "modules_to_save")


def _mark_of(pieces: list[Piece]) -> object:
    """With the forward memory, which an offload replaces."""
    return mark_of_values(t for p in pieces for t in (p.master, p.forward) if t is not None)
