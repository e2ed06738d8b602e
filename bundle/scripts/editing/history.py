"""A scan's structures as steps that can be undone. Given a folder, they outlive the process.

index.json    which steps there are, and how many of them are done
N.step        two lines of JSON: the step's `Step`, and by id the voxels that it flipped in each `mask` and `brushed`
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..common.atomic import replacing, write_json
from ..common.errors import ResourceError
from .mask import Mask
from .structures import EditableStructure, Structures, flipped_voxels

_PARTS = ("mask", "brushed")
_Flips = Mapping[str, Mapping[int, Mask]]
"""The voxels that a step changed: by part (`mask` or `brushed`), and then by structure id."""


@dataclass(frozen=True)
class Step:
    """The state after one edit, without the voxels."""

    number: int = 0
    structures: Structures = field(default_factory=dict)
    """The structures after the edit, with their masks left empty."""
    warnings: Sequence[str] = ()
    points: dict[str, Any] | None = None
    """For a click: the id `structure`, and its `inside` and `outside` points so far, each of which had a step."""


@dataclass(frozen=True)
class Index:
    """The content of index.json."""

    steps: Sequence[int] = ()
    done: int = 0
    revision: int = 0
    """A count of all changes, undo included, by which a client can tell whether it has missed one."""
    edited: bool = False
    """Whether any step, even one that was undone, was a user's own work."""
    corrected: bool = False
    """Whether the present structures hold a user's work."""

    def __post_init__(self) -> None:
        if not 0 <= self.done <= len(self.steps):
            raise ValueError(f"{self.done} of {len(self.steps)} steps cannot be done.")


def read_index(folder: Path) -> Index:
    """The index of the history in a folder. It is empty if there is none."""
    path = folder / "index.json"
    with reading(path):
        if not path.exists():
            return Index()
        stored = json.loads(path.read_bytes())
        return Index(**{name: stored[name] for name in asdict(Index())})


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to parse a history's file into an error that names the file."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, FileNotFoundError, zlib.error) as error:
        raise ResourceError(f"{path} is damaged. Restore it from a backup, or move its folder away.") from error


class EditHistory:
    """Steps from no structures to the present ones. Not safe among threads."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self.index = Index() if folder is None else read_index(folder)
        self._steps: dict[int, Step] = {}
        self._flips: dict[int, _Flips] = {}
        """The changed voxels, by step number. Only a history without a folder keeps them in memory."""
        self._structures: Structures | None = None

    @property
    def can_undo(self) -> bool:
        return self.index.done > 0

    @property
    def can_redo(self) -> bool:
        return self.index.done < len(self.index.steps)

    @property
    def structures(self) -> Structures:
        """The present structures. The steps are replayed when they are first needed."""
        if self._structures is None:
            self._structures = self._replay({}, self.index.steps[: self.index.done], self.step())
        return self._structures

    @property
    def nbytes(self) -> int:
        return sum(each.mask.nbytes for each in list((self._structures or {}).values()))

    def step(self, back: int = 0) -> Step:
        """The last step that is done, or the one `back` steps before it. -1 is the next one to redo."""
        if back >= self.index.done:
            return Step()
        number = self.index.steps[self.index.done - 1 - back]
        if number not in self._steps:
            with reading(self._file(number)), self._file(number).open("rb") as file:
                self._steps[number] = _parse_step(json.loads(file.readline()))
        return self._steps[number]

    def before(self, count: int) -> Structures:
        """The structures as they were before the last `count` steps."""
        if not count:
            return self.structures
        done = self.index.done
        return self._replay(self.structures, self.index.steps[done - count : done], self.step(count))

    def add(self, structures: Structures, warnings: Sequence[str] = (), points: dict[str, Any] | None = None) -> None:
        """Take these structures as a new step, in place of any steps that were undone."""
        without_masks = {
            class_id: replace(each, mask=Mask(), brushed=Mask()) for class_id, each in sorted(structures.items())
        }
        step = Step(self.index.revision + 1, without_masks, tuple(warnings), points)
        self._store(step, {part: flipped_voxels(self.structures, structures, part) for part in _PARTS})
        done = self.index.done
        dropped = self.index.steps[done:]
        self._commit([*self.index.steps[:done], step.number], done + 1, structures)
        for number in dropped:
            self._flips.pop(number, None)
            if self._folder is not None:
                self._file(number).unlink(missing_ok=True)

    def undo(self) -> bool:
        """Take back one step. Returns whether there was one."""
        if not self.can_undo:
            return False
        self._commit(self.index.steps, self.index.done - 1, self.before(1))
        return True

    def redo(self) -> bool:
        """Do again the step that was last undone. Returns whether there was one."""
        if not self.can_redo:
            return False
        step = self.step(-1)
        self._commit(self.index.steps, self.index.done + 1, self._replay(self.structures, [step.number], step))
        return True

    def _replay(self, start: Structures, numbers: Sequence[int], last: Step) -> Structures:
        """Flip the voxels of these steps, which does or undoes them, and name the outcome as `last` does."""
        masks = {part: {class_id: getattr(each, part) for class_id, each in start.items()} for part in _PARTS}
        for number in numbers:
            for part, flips in self._read_flips(number).items():
                for class_id, flipped in flips.items():
                    masks[part][class_id] = masks[part].get(class_id, Mask()) ^ flipped
        return {
            class_id: replace(
                each, mask=masks["mask"].get(class_id, Mask()), brushed=masks["brushed"].get(class_id, Mask())
            )
            for class_id, each in last.structures.items()
        }

    def _store(self, step: Step, flips: _Flips) -> None:
        if self._folder is None:
            self._flips[step.number] = flips
        else:
            without_masks = {class_id: _fields_without_masks(each) for class_id, each in step.structures.items()}
            encoded = {
                part: {class_id: mask.encode() for class_id, mask in masks.items()} for part, masks in flips.items()
            }
            with replacing(self._file(step.number)) as temporary:
                lines = [vars(step) | {"structures": without_masks}, encoded]
                temporary.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        self._steps[step.number] = step

    def _read_flips(self, number: int) -> _Flips:
        if self._folder is None:
            return self._flips[number]
        with reading(self._file(number)):
            encoded = json.loads(self._file(number).read_bytes().splitlines()[1])
            return {
                part: {int(class_id): Mask.decode(mask) for class_id, mask in encoded[part].items()} for part in _PARTS
            }

    def _commit(self, steps: Sequence[int], done: int, structures: Structures) -> None:
        """Write the index, which is the moment at which a step, an undo or a redo takes effect."""
        corrected = any(each.corrected for each in structures.values())
        edited = self.index.edited or corrected or any(each.colour for each in structures.values())
        index = Index(steps, done, self.index.revision + 1, edited, corrected)
        if self._folder is not None:
            write_json(asdict(index), self._folder / "index.json")
        self.index = index
        self._structures = structures

    def _file(self, number: int) -> Path:
        assert self._folder is not None
        return self._folder / f"{number}.step"


def _fields_without_masks(structure: EditableStructure) -> dict[str, Any]:
    return {name: value for name, value in vars(structure).items() if name not in _PARTS}


def _parse_step(fields: dict[str, Any]) -> Step:
    structures = {}
    for class_id, stored in fields["structures"].items():
        colour = stored["colour"] and tuple(stored["colour"])
        structures[int(class_id)] = EditableStructure(**stored | {"colour": colour})
    return Step(fields["number"], structures, fields["warnings"], fields["points"])
