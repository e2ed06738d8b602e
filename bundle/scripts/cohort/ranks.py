"""This process's place among those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from ..common.errors import ResourceError

_Item = TypeVar("_Item")
# A rank whose share was already complete waits for the others for as long as the cohort takes.
_PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class Ranks:
    """This process's rank, the number of ranks, and their `torch.distributed` group if it is not the default one."""

    rank: int = 0
    count: int = 1
    group: Any = None

    def gather(self, item: _Item) -> list[_Item]:
        """Return every rank's item, in the order of the ranks, once all of them have called this."""
        if self.count == 1:
            return [item]
        from torch import distributed

        gathered = [item] * self.count
        try:
            distributed.all_gather_object(gathered, item, group=self.group)
        except RuntimeError as error:
            raise ResourceError("Another rank has stopped. Run again to finish the cohort.") from error
        return gathered


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Connect to the other ranks, if there are any. They exchange only outcomes, over gloo, which needs no GPU."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks()
        return
    from torch import distributed

    group = None
    try:
        if distributed.is_initialized():
            group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        else:
            distributed.init_process_group("gloo", timeout=_PATIENCE)
    except (ValueError, RuntimeError) as error:
        raise ResourceError(
            f"RANK and WORLD_SIZE are set, but the ranks cannot meet: {error}. Start with torchrun, or unset them."
        ) from error
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(group)
