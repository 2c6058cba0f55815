"""A checkpoint's tensors, mapped but not read, and which of them a model has claimed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from redshard_router.settings import StartupError
from redshard_server.models import weight_files
from redshard_server.models.weight_files import some

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LFS = b"version https://git-lfs"
_SPARE = (
    "rotary_emb.inv_freq",
    *(  # Activations and the cache are never quantised here.
        f".{name}_{kind}"
        for name in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
        for kind in ("scale", "zero_point")
    ),
)


def open_checkpoint(folder: Path, optional: bool = False) -> dict[str, Tensor]:
    """Views of the mapped files. If they are `optional`, a missing file gives no tensors."""
    listed = weight_files.read_index(folder, weight_files.names_in(folder))
    names = weight_files.shards(listed)
    if optional and weight_files.missing(folder, names):
        return {}
    weight_files.require(folder, names, folder)
    tensors: dict[str, Tensor] = {}
    for name in names:
        held = _map(folder / name)
        tensors |= {key: held[key] for key in held if listed.get(key, name) == name}
    return tensors


def _map(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as raw:  # safetensors words every failure to open as "No such file"
            if raw.read(len(_LFS)) == _LFS:
                raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
        file = safe_open(path, "pt")
        return {key: file.get_tensor(key) for key in list(file.keys())}
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or incomplete: {error}") from error


class Stored(dict[str, Tensor]):
    """Is empty where memory is planned from the config alone."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self.claimed: set[str] = set()

    def claim(
        self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        """A tensor that is absent gets a stand-in, so that `check` can name all such at once."""
        self.claimed.add(name)
        if name not in self:
            return torch.empty(shape, dtype=dtypes[0], device="meta")
        tensor = self[name]
        if tensor.shape != tuple(shape):
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype not in dtypes:
            found, wanted = (str(t).removeprefix("torch.") for t in (tensor.dtype, dtypes[0]))
            raise StartupError(
                f"{name} is stored as {found}, but config.json implies "
                + ("unquantised weights" if dtypes is FLOATS else wanted)
            )
        return tensor

    def groups(self, name: str, inputs: int, count: int) -> Tensor | None:
        """Claims the group of each input, if that is stored. All -1 means the usual order."""
        if name not in self:
            return None
        groups = self.claim(name, [inputs], [torch.int32, torch.int64]).long()
        if (groups == -1).all():
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"{name} names groups that have no scales")
        return groups

    def skip(self, *names: str) -> None:
        """Those of these that exist need no place in the model."""
        self.claimed.update(name for name in names if name in self)

    def holds(self, name: str, planned: bool) -> bool:
        """The files know best. Without them, what the config has `planned` answers."""
        return name in self if self else planned

    def check(self, whole: bool) -> None:
        """Of a `whole` model, no weights may be left over."""
        if missing := self.claimed - self.keys():
            raise StartupError(f"the checkpoint has no weights for {some(missing)}")
        unused = self.keys() - self.claimed if whole else set()
        if unused := {name for name in unused if not name.endswith(_SPARE)}:
            raise StartupError(f"config.json describes a model with no place for {some(unused)}")


def upload(part: Tensor, device: torch.device) -> Tensor:
    """Keeps the order of the strides, so that the device does any transposing."""
    if device.type == "cpu":
        return part
    return torch.empty_like(part, pin_memory=True).copy_(part).to(device, non_blocking=True)
