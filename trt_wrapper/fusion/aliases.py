"""Which values of a trace share their memory, and where a write in place makes that matter."""

from ..export.operations import Operation, Slot, Trace

_VIEWS_OF_THE_FIRST = {
    *("getitem", "cartesian_prod", "conj_physical", "einsum", "sum_to_size", "type_as"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view"),
}
"""Operators that may return their first input or views of it, though their schemas do not say so."""
_VIEWS_OF_EACH = {"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid"}
"""The same, for operators that return such a view for each of several inputs."""


def shared_with_caller(trace: Trace) -> set[str]:
    """The values that may share memory with an input or a weight."""
    owners = _owners(trace)
    given = {owners[name] for name in (*trace.inputs, *trace.weights, *trace.constants)}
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
    """For each value, one that stands for all those whose memory it may share."""
    owners = {name: name for name in (*trace.inputs, *trace.weights, *trace.constants)}
    for operation in trace.operations:
        joined = [owners[name] for name in _aliased_arguments(operation, written=False)]
        owners[operation.name] = joined[0] if joined else operation.name
        if len(joined) > 1:
            owners |= {name: joined[0] for name, owner in owners.items() if owner in joined}
    return owners


def _aliased_arguments(operation: Operation, written: bool) -> list[str]:
    """The arguments that the result may share memory with, by the operator's schema; or those that it writes to."""
    name = operation.short_name
    is_dropout = "dropout" in name  # Outside training, it returns its input.
    if name in _VIEWS_OF_THE_FIRST or is_dropout:
        return [] if written else operation.reads()[:1]
    if name in _VIEWS_OF_EACH:
        return [] if written else operation.reads()
    given = operation.named_arguments()
    names = []
    for argument in operation.function._schema.arguments:
        if argument.alias_info and (argument.alias_info.is_write or not written):
            value = given[argument.name]
            names += [slot.name for slot in (value if isinstance(value, list) else [value]) if isinstance(slot, Slot)]
    return names
