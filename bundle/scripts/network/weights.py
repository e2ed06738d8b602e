"""Checkpoints, in any of the layouts that VISTA3D's are saved in, loaded strictly."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from ..common.errors import ResourceError
from .architecture import tensor_shapes
from .checkpoint import Checkpoint
from .tensors import Weights

_WRAPPER_PREFIXES = re.compile(r"^(module\.|network\.)+")
_RESEARCH_MLP = re.compile(r"^(point_head\.transformer\.layers\.\d+\.mlp)\.lin([12])\.")
_RESEARCH_UNUSED = ("weight_mapper.", "point_head.output_add_hypernetworks_mlps.")


def load_network(name: str, checkpoint: Checkpoint | Path) -> Weights:
    """Load the tensors of the network `name`, as FP32 on the CPU. What happens to the file later cannot change them."""
    if isinstance(checkpoint, Path):
        checkpoint = Checkpoint(checkpoint)
    tensors = _read(checkpoint.path, checkpoint.copy_path())
    _check(tensors, tensor_shapes(name), checkpoint.path, name)
    return Weights({key: tensor.detach().float() for key, tensor in tensors.items()})


def _content(copy: Path, suffix: str) -> object:
    """Whatever was saved in the file. Its tensors are mapped from it, and not copied again."""
    if suffix.lower() == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return load_file(copy)
        except SafetensorError as error:
            raise ValueError(error) from error
    return torch.load(copy, map_location="cpu", mmap=_can_be_mapped(copy), weights_only=True)


def _can_be_mapped(copy: Path) -> bool:
    """Whether the file is a zip as `torch.save` writes it. PyTorch would take compressed entries' bytes for weights."""
    try:
        with zipfile.ZipFile(copy) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _read(checkpoint: Path, copy: Path) -> dict[str, torch.Tensor]:
    """Read a checkpoint's tensors from its copy, and give them MONAI's names."""
    try:
        content = _content(copy, checkpoint.suffix)
    except OSError as error:
        raise ResourceError(f"Cannot read the checkpoint {checkpoint}: {error.strerror or error}.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ResourceError(
            f"Cannot load the checkpoint {checkpoint}: it is damaged, is not a PyTorch or .safetensors file, or holds "
            "objects other than tensors, which are never loaded. "
            "Fetch it again, or save only the network's state_dict()."
        ) from error

    for wrapper in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ResourceError(f"The checkpoint {checkpoint} holds no named tensors. Save the network's state_dict().")
    renamed = {
        _RESEARCH_MLP.sub(r"\1.linear\2.", _WRAPPER_PREFIXES.sub("", str(key))): value
        for key, value in content.items()
        if isinstance(value, torch.Tensor)
    }
    return {key: tensor for key, tensor in renamed.items() if not key.startswith(_RESEARCH_UNUSED)}


def _check(
    found: Mapping[str, torch.Tensor], wanted: Mapping[str, tuple[int, ...]], checkpoint: Path, name: str
) -> None:
    faults = [f"{key} is missing" for key in wanted if key not in found]
    faults += [
        f"{key} has shape {tuple(found[key].shape)} instead of {shape}"
        for key, shape in wanted.items()
        if key in found and found[key].shape != shape
    ]
    faults += [f"{key} is not part of the network" for key in found if key not in wanted]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ResourceError(
            f"The checkpoint {checkpoint} does not fit the model {name}: {'; '.join(faults[:3])}{more}. "
            "Point infer#ckpt_name at a checkpoint of this network."
        )
