"""Which values of a trace share their memory, and where a write in place makes that matter."""

from ..export.operations import Operation, Slot, Trace

_UNDECLARED_VIEWS = {"atleast_1d", "atleast_2d", "atleast_3d", "einsum", "sum_to_size", "type_as"}
"""Operators that may return their input or a view of it, though their schemas do not say so."""


def shared_with_caller(trace: Trace) -> set[str]:
    """The values that may share memory with an input or a weight."""
    owners = _owners(trace)
    given = {*trace.inputs, *trace.weights, *trace.constants}
    return {name for name, owner in owners.items() if owner in given}


def written_through_aliases(trace: Trace) -> set[str]:
    """The values that must stay real tensors, since one of them is changed in place and read through another.

    After `x.relu_()` a trace calls the tensor by that operation's name, so the write is like any other operation.
    After `x[0].zero_()` it goes on reading `x`.
    """
    owners = _owners(trace)
    made_at = {operation.name: index for index, operation in enumerate(trace.operations)}
    last_read = last_reads(trace)
    exposed = set()
    for index, operation in enumerate(trace.operations):
        for target in _aliased_arguments(operation, written=True):
            aliases = [name for name, owner in owners.items() if owner == owners[target]]
            if any(made_at.get(name, -1) < index < last_read.get(name, -1) for name in aliases):
                exposed.add(owners[target])
    return {name for name, owner in owners.items() if owner in exposed}


def last_reads(trace: Trace) -> dict[str, int]:
    """For each value, the position of the last operation that reads it. Outputs are read after all operations."""
    positions = {name: index for index, operation in enumerate(trace.operations) for name in operation.reads()}
    return positions | dict.fromkeys(trace.outputs, len(trace.operations))


def writes_in_place(operation: Operation) -> bool:
    return bool(_aliased_arguments(operation, written=True))


def _owners(trace: Trace) -> dict[str, str]:
    """For each value, the earliest one whose memory it may share."""
    owners = {name: name for name in (*trace.inputs, *trace.weights, *trace.constants)}
    for operation in trace.operations:
        aliased = _aliased_arguments(operation, written=False)
        owners[operation.name] = owners[aliased[0]] if aliased else operation.name
    return owners


def _aliased_arguments(operation: Operation, written: bool) -> list[str]:
    """The arguments that the result may share memory with, by the operator's schema; or those that it writes to."""
    name = operation.short_name
    is_dropout = "dropout" in name  # Outside training, it returns its input.
    if name == "getitem" or name in _UNDECLARED_VIEWS or is_dropout:
        return [] if written else operation.reads()[:1]
    given = operation.named_arguments()
    names = []
    for argument in operation.function._schema.arguments:
        if argument.alias_info and (argument.alias_info.is_write or not written):
            value = given[argument.name]
            names += [slot.name for slot in (value if isinstance(value, list) else [value]) if isinstance(slot, Slot)]
    return names
