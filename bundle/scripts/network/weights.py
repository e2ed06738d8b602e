"""Checkpoints, in any of the layouts that VISTA3D's are saved in, loaded strictly."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets.vista3d import VISTA3D
from torch.overrides import TorchFunctionMode

from ..common.errors import ResourceError
from .architecture import build_network

_WRAPPER_PREFIXES = re.compile(r"^(module\.|network\.)+")
_RESEARCH_MLP = re.compile(r"^(point_head\.transformer\.layers\.\d+\.mlp)\.lin([12])\.")
_RESEARCH_UNUSED = ("weight_mapper.", "point_head.output_add_hypernetworks_mlps.")


def load_network(name: str, checkpoint: Path) -> VISTA3D:
    """The network `name` with the checkpoint's weights: FP32, on the CPU, in eval mode and without gradients.

    The tensors are mapped from the file, so they cost no time until they are used.
    """
    tensors = _read(checkpoint)
    with _SkipInitialisation():
        network = build_network(name)
    _check(tensors, network.state_dict(), checkpoint, name)
    network.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
    return network.eval().requires_grad_(False)


class _SkipInitialisation(TorchFunctionMode):
    """Leaves new parameters as untouched memory. The meta device would too, but takes over a second to import."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def _read(checkpoint: Path) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors under MONAI's names."""
    try:
        # Only torch.save's zip format can be mapped.
        content = torch.load(checkpoint, map_location="cpu", mmap=zipfile.is_zipfile(checkpoint), weights_only=True)
    except OSError as error:
        raise ResourceError(f"Cannot read the checkpoint {checkpoint}: {error.strerror or error}.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ResourceError(
            f"Cannot load the checkpoint {checkpoint}: it is damaged, is not a PyTorch file, or holds objects other "
            "than tensors, which are never loaded. Fetch it again, or save only the network's state_dict()."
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


def _check(found: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor], checkpoint: Path, name: str) -> None:
    faults = [f"{key} is missing" for key in wanted if key not in found]
    faults += [
        f"{key} has shape {tuple(found[key].shape)} instead of {tuple(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in found and found[key].shape != tensor.shape
    ]
    faults += [f"{key} is not part of the network" for key in found if key not in wanted]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ResourceError(
            f"The checkpoint {checkpoint} does not fit the model {name}: {'; '.join(faults[:3])}{more}. "
            "Point infer#ckpt_name at a checkpoint of this network."
        )
