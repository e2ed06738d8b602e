"""What a segmentation gives: labels on the scan's grid, and all that is needed to save them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from nibabel.nifti1 import Nifti1Image
from nibabel.nifti2 import Nifti2Header, Nifti2Image
from numpy.typing import NDArray

from ..anatomy import classes
from ..anatomy.clicking import find_label
from ..anatomy.levels import ORGANS
from ..anatomy.prompts import Prompt
from ..common import values
from ..common.errors import InputError, ResourceError
from ..config.settings import OutputSettings
from ..volumes.geometry import LPS_TO_RAS
from ..volumes.layers import Layers
from ..volumes.volume import Volume
from .checks import check_anatomy
from .clean import remove_islands
from .destination import label_map_path
from .edited import changed_ids
from .record import Origin, describe_settings
from .record_file import Record
from .save import save_labels
from .segments import Colour, Segment
from .statistics import measure
from .structures import Labelled

if TYPE_CHECKING:
    import SimpleITK


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Labels on a scan's own grid. A result never changes."""

    volume: Volume
    layers: Layers
    prompt: Prompt
    origin: Origin
    backend: str = "none: the labels were given"
    """What ran the network, with its device and precision."""
    warnings: tuple[str, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time that each stage took, by the stage's name."""
    colours: Mapping[int, Colour] = field(default_factory=dict)
    """The colours that differ from the default, by id."""
    removed_voxels: Mapping[int, int] | None = None
    """How many voxels `cleaned` removed, by id. None if the result was not cleaned."""
    base: Layers | None = None
    """For a result of clicks, the labels that they corrected."""
    edited_before: frozenset[int] = frozenset()
    """The ids that were edited already, in its base or in the labels that were given."""
    unused_names: Mapping[int, str] = field(default_factory=dict)
    """For labels from elsewhere, the names that were given and that no voxel has. `evaluate` counts them as absent."""

    def __repr__(self) -> str:
        return f"<Result of {self.volume}: {len(self.names)} classes, {len(self.warnings)} warnings>"

    @cached_property
    def labels(self) -> NDArray[Any]:
        """(X, Y, Z) class ids, indexed as the input's own array is: uint8, or uint16 where needed. Read-only.

        Where structures overlap, this has the inner one. `mask` gives each of them whole.
        """
        labels = self.layers.flat.view()
        labels.flags.writeable = False
        return labels

    @property
    def affine(self) -> NDArray[np.float64]:
        """The 4x4 matrix from the indices of `labels` to RAS millimetres."""
        return self.volume.affine.copy()

    @property
    def names(self) -> dict[int, str]:
        """The name of every class that was asked for, whether it was found or not, by id."""
        return dict(zip(self.prompt.class_ids, self.prompt.names, strict=True))

    @cached_property
    def labelled(self) -> Labelled:
        """The scan with its labels, as the writers take it."""
        hu = self.origin.settings.scan.expects_hu
        return Labelled(self.volume, self.layers, self.names, hu, self.colours, self.edited)

    @cached_property
    def edited(self) -> frozenset[int]:
        """The ids of the structures that clicks or a person have changed."""
        clicks = self.prompt.clicks
        if clicks is None:
            return self.edited_before
        clicked = clicks.class_id or clicks.foreground
        return self.edited_before | {clicked} | changed_ids(self.layers.maps[self.prompt.level(clicked)])

    @cached_property
    def findings(self) -> tuple[str, ...]:
        """Sentences on what is unusual in the anatomy, such as a liver on the left. Empty if nothing is."""
        if ORGANS not in self.prompt.layers or ORGANS not in self.layers.maps:
            return ()
        organs = {class_id: self.names[class_id] for class_id in self.prompt.layers[ORGANS]}
        return check_anatomy(self.layers.arrays[ORGANS], self.volume.affine, organs)

    def cleaned(self) -> "Result":
        """This result without the organs' small islands. Its `removed_voxels` says how many voxels went."""
        layers, removed = remove_islands(self.layers, self.volume.affine, self.names)
        return replace(self, layers=layers, removed_voxels=removed)

    def mask(self, structure: int | str) -> NDArray[np.bool_]:
        """The (X, Y, Z) mask of one whole structure, or of a group such as `kidney`, given by name or id."""
        names = self.names
        by_id = not isinstance(structure, str) or structure.strip().isdecimal()
        if (class_id := find_label(structure, names)) is not None:
            namesakes = [other for other in names if names[other] == names[class_id]]
            return self._mask_of([class_id] if by_id else namesakes)
        table = self.origin.settings.classes
        name = table.name(int(structure)) if by_id else str(structure)
        members = [table.name(member) for member in table.members(name)]
        if not members:  # Labels from elsewhere may have a group that the model's table lacks.
            members = [classes.class_name(member) for member in classes.group_members(name)]
        ids = [find_label(member, names) for member in members]
        if not ids or None in ids:
            hint = values.suggestion(name, names.values())
            raise InputError(f"{structure!r} is not among the classes of this result, which `names` lists.{hint}")
        return self._mask_of([class_id for class_id in ids if class_id])

    def _mask_of(self, class_ids: Sequence[int]) -> NDArray[np.bool_]:
        mask = np.zeros(self.layers.shape, np.bool_, order="F")
        for structure in self.labelled.structures:
            if structure.class_id in class_ids:
                mask[structure.box] |= structure.mask
        return mask

    def segments(self) -> list[Segment]:
        """Each of `names` as a mask in its bounding box, which is empty for a class that was not found."""
        found = {structure.class_id: structure for structure in self.labelled.structures}
        segments = []
        for class_id, name in self.names.items():
            segment = Segment.absent(class_id, name, self.prompt.level(class_id))
            if class_id in found:
                segment = replace(segment, box=found[class_id].box, mask=found[class_id].mask)
            segments.append(replace(segment, colour=self.colours.get(class_id), edited=class_id in self.edited))
        return segments

    def statistics(self) -> list[dict[str, Any]]:
        """A row for each of `names`: class_id, name, voxels, volume_ml, mean_hu, std_hu and touches_edge."""
        return list(measure(self.labelled)["structures"])

    def to_nibabel(self) -> Nifti1Image:
        """The labels as a new nibabel image. A NIfTI scan's qform, sform and units are kept."""
        header = self.volume.header
        kind: Any = Nifti2Image if isinstance(header, Nifti2Header) else Nifti1Image
        image: Nifti1Image = kind(self.labels.copy("F"), header.get_best_affine(), header, dtype=self.labels.dtype)
        return image

    def to_sitk(self) -> "SimpleITK.Image":
        """The labels as a new SimpleITK image, with the scan's origin, spacing and direction, in ITK's LPS."""
        try:
            import SimpleITK
        except ImportError as error:
            raise ResourceError("to_sitk needs SimpleITK. Run: pip install SimpleITK") from error

        lps = LPS_TO_RAS @ self.volume.itk_affine
        spacing = np.linalg.norm(lps[:3, :3], axis=0)
        image: Any = SimpleITK.GetImageFromArray(self.labels.T)
        image.SetOrigin(lps[:3, 3].tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
        return image  # type: ignore[no-any-return]

    def save(self, folder: str | os.PathLike[str] | None = None, outputs: str | Sequence[str] | None = None) -> Path:
        """Write the label map, `outputs` and the record as the command does, and return the label map's path.

        Both arguments default to the model's settings.
        """
        output = self.origin.settings.output
        if folder is not None:
            output = replace(output, path=values.path("folder", folder))
        if outputs is not None:
            output = replace(output, outputs=values.words("outputs", outputs))
        return self.save_as(label_map_path(output, self.volume.name), output)[0]

    def save_as(self, label_map: Path, output: OutputSettings) -> list[Path]:
        """Write the label map at exactly that path, and the rest beside it. Returns all but the record's path."""
        origin = replace(self.origin, settings=replace(self.origin.settings, output=output))
        return save_labels(self.labelled, origin, lambda: self._facts(origin), label_map)

    def describe(self) -> Record:
        """The record that saving would write, without the time of writing and the list of files."""
        return self.origin.describe() | self._facts(self.origin)

    def _facts(self, origin: Origin) -> Record:
        """The part of the record that tells of the prompt and of the run."""
        settings = describe_settings(origin.settings, self.prompt)
        given = self.layers if origin.weights_sha256 is None else self.base
        if given is not None:  # The settings alone would not make these labels again.
            digest = xxhash.xxh128()
            for layer in given.arrays.values():
                digest.update(layer.ravel("F").data)
            settings["base"] = digest.hexdigest()
        facts: Record = {
            "fingerprint": self.volume.fingerprint,
            "settings": settings,
            "names": {str(class_id): name for class_id, name in self.names.items()},
            "layers": {str(level): list(ids) for level, ids in self.prompt.layers.items()},
            "edited": sorted(self.edited),
            "backend": self.backend,
            "seconds": {stage: round(value, 3) for stage, value in self.seconds.items() if stage != "load"},
            "warnings": list(self.warnings),
            "findings": list(self.findings),
        }
        if self.unused_names:
            facts["unused_names"] = {str(class_id): name for class_id, name in self.unused_names.items()}
        if self.removed_voxels is not None:
            facts["removed_voxels"] = {str(class_id): count for class_id, count in self.removed_voxels.items()}
        return facts
