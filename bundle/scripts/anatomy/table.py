"""The classes that one model can segment: VISTA3D's own, or those of a fine-tuned checkpoint."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from ..common.errors import InputError
from . import classes
from .levels import level_of, level_of_name
from .names import read_names


@dataclass(frozen=True)
class ClassTable:
    """Names and ids, and what "everything" is. Groups and layers follow a class's name, whatever its id."""

    names: Mapping[int, str] = field(hash=False)
    """Every name by its id, including groups that have an id, and classes that the model is not trained on."""
    trained: frozenset[int]
    """The ids that the model can segment without clicks."""
    everything: tuple[int, ...] | None
    """What an empty prompt asks for. None if that depends on a modality which has not been set."""
    ctmr: bool = False
    """Whether this is for the CT+MR model, which takes no clicks."""
    path: Path | None = None
    """The file of the setting `class_table`. None for VISTA3D's own tables."""
    levels: Mapping[int, int] = field(default_factory=dict, hash=False)
    """The levels that the file gives, by id."""

    def name(self, class_id: int) -> str:
        """The name of an id, or "class N" if the table lacks it."""
        return self.names.get(class_id, f"class {class_id}")

    def find(self, name: str) -> int | None:
        """The id of a name in this table, in any of its spellings."""
        found = self._ids_by_key.get(classes.squeezed(name))
        return found or self._ids_by_key.get(classes.name_key(name))

    def members(self, item: int | str) -> tuple[int, ...]:
        """The classes of the group that an id or a name stands for. Empty if it is no group."""
        class_id = item if isinstance(item, int) else self.find(item)
        if class_id in self.trained:
            return ()
        name = self.name(item) if isinstance(item, int) else item
        found = (self.find(classes.class_name(member)) for member in classes.group_members(name))
        return tuple(member for member in found if member in self.trained)

    @property
    def classes(self) -> dict[int, str]:
        """The names of the classes that can be segmented without clicks, by id."""
        return {class_id: name for class_id, name in self.names.items() if class_id in self.trained}

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        """The members of each named group that has at least two classes here."""
        groups = {name: self.members(name) for name in classes.NAMED_GROUPS}
        return {name: members for name, members in groups.items() if len(members) > 1}

    def level(self, class_id: int, beside: Collection[int] = ()) -> int:
        """The level of a class's layer, when the classes `beside` are asked for with it."""
        if self.path is None:
            return level_of(class_id, beside)
        return self.levels.get(class_id, level_of_name(self.name(class_id)))

    def search(self, query: str) -> dict[int, str]:
        """The class with this id, or those whose name holds every word, or else what the name means in a prompt."""
        if query.strip().isdecimal():
            found = [int(query)]
        else:
            words = classes.words_of(query)
            found = [i for i, name in self.names.items() if all(word in classes.squeezed(name) for word in words)]
            if not found:
                found = list(self.members(query) or [self.find(query) or 0])
        if found[0] not in self.names:
            raise InputError(f"No class matches {query!r}.{self.suggest(query)}")
        return {class_id: self.names[class_id] for class_id in found}

    def suggest(self, name: str) -> str:
        """A sentence, after a space, with up to three names that are spelt much like this one. Empty if none is."""
        others = [other for other in [*classes.NAMED_GROUPS, *classes.SYNONYMS] if self._knows(other)]
        spellings = {classes.sorted_words(known): known for known in [*others, *self.names.values()]}
        close = difflib.get_close_matches(classes.sorted_words(name), spellings, n=3, cutoff=0.7)
        return f" The nearest are: {', '.join(spellings[words] for words in close)}." if close else ""

    def _knows(self, name: str) -> bool:
        return self.find(name) is not None or bool(self.members(name))

    @cached_property
    def _ids_by_key(self) -> dict[str, int]:
        """The id of each name, under both of its normal forms. Of two that share a form, the trained one is meant."""
        ids = sorted(self.names, key=lambda class_id: class_id in self.trained)
        return {key(self.names[i]): i for key in (classes.squeezed, classes.name_key) for i in ids}


@cache
def standard_table(ctmr: bool = False, modality: str | None = None) -> ClassTable:
    """The table of the CT model, or of the CT+MR model for one modality."""
    names = {i: name for i, name in classes.class_names().items() if ctmr or i <= classes.LAST_CT_CLASS}
    untrained = {*classes.GROUPS} if ctmr else {*classes.GROUPS, classes.RECTUM}
    trained = frozenset(i for i, name in names.items() if i not in untrained and not classes.is_deprecated(name))
    everything = None if ctmr and modality is None else classes.EVERYTHING[modality or "CT_BODY"]
    return ClassTable(names, trained, everything, ctmr)


def read_class_table(path: Path, ctmr: bool = False) -> ClassTable:
    """The table in a file of names and ids. All of its classes are "everything"."""
    names, levels = read_names(path)
    ids_by_words: dict[str, int] = {}
    for class_id, name in names.items():
        if class_id > classes.LAST_EMBEDDING:
            raise InputError(f"{path} gives {name!r} the id {class_id}. The network has 1 to {classes.LAST_EMBEDDING}.")
        if classes.is_deprecated(name):
            continue
        other = ids_by_words.setdefault(classes.sorted_words(name), class_id)
        if other != class_id:
            raise InputError(f"{path} has the class {name!r} twice, as {other} and {class_id}. Rename one.")

    def is_group(class_id: int) -> bool:
        """NVIDIA's own table lists kidney, lung and bone, which stand for their members."""
        if class_id not in classes.GROUPS or classes.find_class(names[class_id]) != class_id:
            return False
        return any(classes.find_class(name) in classes.GROUPS[class_id] for name in names.values())

    trained = sorted(class_id for class_id in ids_by_words.values() if not is_group(class_id))
    if not trained:
        raise InputError(f"{path} has only deprecated classes. List those that the checkpoint is trained on.")
    return ClassTable(names, frozenset(trained), tuple(trained), ctmr, path, levels)
