"""The words of a command line, sorted into settings, a verb and its arguments. Every value stays text."""

import inspect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..common import values
from ..common.errors import InputError
from ..config.load import setting_names
from .infer_class import InferClass

VERBS = ("infer_everything", "infer", "batch_infer_everything", "classes", "build_engines", "clear_cache")
_SUBCOMMANDS = ("segment", "click", "edit", "export", "evaluate", "verify", "demo", "build", "doctor", "serve")
_SWITCHES = ("trt", "amp", "save_mask", "separate_folder", "huggingface#enabled", "rewrites#")


@dataclass(frozen=True)
class Command:
    """A command line of the research scripts. With no verb, the demo runs."""

    settings: dict[str, str]
    verb: str | None
    arguments: dict[str, str]


def parse_command(argv: Sequence[str]) -> Command:
    """Read `[settings] [-] [verb [arguments]]`. No argument shares a setting's name, so flags may stand anywhere."""
    flags, loose = _split(argv)
    verb = loose.pop(0).replace("-", "_") if loose else None
    if verb in _SUBCOMMANDS:
        raise InputError(f"{verb} comes first, and takes settings after --set: vista3d {verb} --set KEY=VALUE.")
    if verb is not None and verb not in VERBS:
        raise InputError(
            f"Unknown verb {verb!r}.{values.suggestion(verb, VERBS, '{}')} Quote any value that holds spaces."
        )
    parameters = _parameters(verb) if verb else {}
    arguments = {name: flags.pop(name) for name in parameters if name in flags}
    unfilled = [name for name in parameters if name not in arguments]
    # Only the first argument goes without its flag: a stray word must not become a prompt.
    if loose and unfilled and unfilled[0] == next(iter(parameters)):
        arguments[unfilled[0]] = loose.pop(0)
    if loose:
        raise InputError(f"Unexpected {loose[0]!r} after {verb}. Give it with a flag; quote values that hold spaces.")

    for name in flags:
        _refuse_misplaced(name, verb, list(parameters))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{verb} needs --{name}.")
    return Command(flags, verb, arguments)


def is_known_flag(word: str) -> bool:
    """Whether the verb `classes` takes this word as a flag."""
    name = values.setting_key(word[2:].partition("=")[0]).partition("#")[0]
    known = {"config_file", "search", *(key.partition("#")[0] for key in setting_names())}
    return word.startswith("--") and (name in known or name.removeprefix("no") in known)


def _split(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Sort the words into flags with their values, and the loose words between them."""
    words = deque(argv)
    flags: dict[str, str] = {}
    loose = []
    while words:
        word = words.popleft()
        if word in ("-", "--"):
            continue
        if not word.startswith("--"):
            loose.append(word)
            continue
        name, has_value, value = word[2:].partition("=")
        name = values.setting_key(name)
        if name.startswith("no") and name[2:] in _SWITCHES and not has_value:
            name = name[2:]
            value = "false"
        elif not has_value:
            value = _take_value(name, words)
        while value.count("[") > value.count("]") and value.startswith("[") and words:
            value += " " + words.popleft()  # The shell has split an unquoted list at its spaces.
        if flags.setdefault(name, value) != value:
            raise InputError(f"--{name} is given twice, as {flags[name]!r} and {value!r}. Give it once.")
    return flags, loose


def _take_value(name: str, words: deque[str]) -> str:
    """Take the value of the flag `name` off the front of `words`. A switch with no value is true."""
    absent = not words or words[0] == "-" or words[0].startswith("--")
    if name.startswith(_SWITCHES) and (absent or words[0] in VERBS):
        return "true"
    if absent and (name in setting_names() or name == "config_file" or any(name in _parameters(v) for v in VERBS)):
        raise InputError(f"--{name} needs a value.")
    return "" if absent else words.popleft()


def _parameters(verb: str) -> dict[str, inspect.Parameter]:
    """A verb's arguments by name, without `self`."""
    return dict(list(inspect.signature(getattr(InferClass, verb)).parameters.items())[1:])


def _refuse_misplaced(name: str, verb: str | None, parameters: Sequence[str]) -> None:
    """Refuse a flag that is, or looks most like, a verb's argument. Loading the settings refuses the others."""
    owners = [other for other in VERBS if name in _parameters(other)]
    if owners:
        instead = f"not of {verb}" if verb else f"but no verb is given. Put `- {owners[0]}` before it"
        raise InputError(f"--{name} is an argument of {' and '.join(owners)}, {instead}.")
    own = [*parameters, "config_file"]
    guess = values.nearest(name, [*setting_names(), *own])
    if name != "config_file" and guess in own:
        raise InputError(f"Unknown flag --{name}. Did you mean --{guess}?")
