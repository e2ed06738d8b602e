"""Pack the network's labels into the server's reply, and unpack them in the client.

`result` holds `backend`, `warnings`, `seconds` and `label_maps`. Each label map is one of the message's arrays: a box
whose first voxel is `corner`, which lies over the request's start labels if `over_start`, and otherwise over zeros.
"""

from typing import Any

from numpy.typing import NDArray

from ..runtime.scan import Labelling
from ..volumes.label_map import LabelMap
from .wire import Message


def labelling_message(labelling: Labelling) -> Message:
    """Put labels into a reply."""
    label_maps = [
        {"corner": [int(span.start) for span in label_map.box], "over_start": label_map.under is not None}
        for label_map in labelling.label_maps
    ]
    result = {
        "backend": labelling.backend,
        "warnings": labelling.warnings,
        "seconds": labelling.seconds,
        "label_maps": label_maps,
    }
    return Message({"result": result}, [label_map.values for label_map in labelling.label_maps])


def labelling_in(reply: Message, shape: tuple[int, ...], start: NDArray[Any] | None = None) -> Labelling:
    """Take the labels of a scan of this (X, Y, Z) shape out of a reply."""
    result = reply.fields["result"]
    label_maps = []
    for described, values in zip(result["label_maps"], reply.arrays, strict=True):
        box = tuple(slice(first, first + size) for first, size in zip(described["corner"], values.shape, strict=True))
        label_maps.append(LabelMap(shape, box, values, start if described["over_start"] else None))
    return Labelling(tuple(label_maps), result["backend"], tuple(result["warnings"]), result["seconds"])
