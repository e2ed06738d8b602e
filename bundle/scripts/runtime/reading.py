"""An image in any form, as a volume and what its record will say of it. Imports no torch."""

import hashlib
import os
from dataclasses import replace
from typing import Any

from ..common import identity, values
from ..common.background import in_background
from ..common.errors import InputError
from ..config.settings import Settings
from ..outputs.record import describe_input
from ..outputs.result import Origin
from ..volumes.memory import volume_from
from ..volumes.read import data_files, read_volume
from ..volumes.volume import Volume


def check_image(image: Any) -> None:
    """Refuse a path that leads nowhere, before anything slow."""
    if isinstance(image, str | os.PathLike) and not os.path.exists(path := values.path("image", image)):  # noqa: PTH110
        identity.stamp(path)


def read_scan(
    image: Any, settings: Settings, affine: Any = None, name: str | None = None, series: Any = None
) -> tuple[Volume, Origin]:
    """`name` replaces what the results are called after, and `series` the setting of that name."""
    if name is not None and (not name.strip(". ") or set(name) & {"/", os.sep, "\0"}):
        raise values.refusal("name", "a file name without folders", name)
    if isinstance(series, str | int):
        settings, series = replace(settings, scan=replace(settings.scan, series=str(series))), None
    if isinstance(image, str | os.PathLike):
        if affine is not None:
            raise InputError("A file has its own geometry. Leave out affine, or give the bare array.")
        path = values.path("image", image)
        stamp = identity.stamp(path, *data_files(path))
        volume = read_volume(path, series=series or settings.scan.series, expect_hu=settings.scan.expects_hu)
        origin = Origin(settings, in_background(lambda: describe_input(path, stamp)).result)
    else:
        volume = volume_from(image, affine, settings.scan.expects_hu)
        origin = Origin(settings, lambda: _describe_voxels(volume))
    return replace(volume, name=name or volume.name), origin


def _describe_voxels(volume: Volume) -> dict[str, Any]:
    digest = hashlib.sha256(volume.affine.tobytes())
    digest.update(volume.voxels.ravel("F").data)
    return {"path": None, "sha256": digest.hexdigest(), "stamp": None}
