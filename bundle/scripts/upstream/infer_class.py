"""`InferClass`, whose methods are the verbs of the research scripts. Heavy imports wait until a verb runs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..anatomy.prompts import Prompt, class_prompt
from ..common import logs, values
from ..config.load import load_settings
from .prompts import click_prompt, scan_path

if TYPE_CHECKING:
    import torch

    from ..outputs.result import Result
    from ..runtime.model import Model
    from .session import Session

_Path = str | os.PathLike[str]
_Classes = int | str | Sequence[int | str] | None


class InferClass:
    """Segments CT scans with VISTA3D. Bad input raises `Vista3dError`, whose message names the cause and the remedy.

    `config_file` is a path, or a list in which later files override earlier ones. Keywords override both:
    `trt=False`, or `infer={"output_path": "masks"}`. The model loads once, with the first verb that needs it.
    An instance serves one thread at a time.
    """

    def __init__(self, config_file: _Path | Sequence[_Path] | None = None, **overrides: Any) -> None:
        from ..outputs.writers import check_settings

        self._settings = load_settings(config_file, overrides)
        check_settings(self._settings.output)
        self._session: Session | None = None
        self._seconds: Mapping[str, float] = {}

    def infer_everything(
        self, image_file: _Path | Mapping[str, _Path], label_prompt: _Classes = None, rank: int | None = None
    ) -> Path:
        """Segment the classes of `label_prompt`, by default all, and return the path of the label map.

        The label map lies on the input's own grid. `rank` is the index of the GPU.
        """
        scan = scan_path(image_file, self._settings.scan.image_key)
        prompt = class_prompt(label_prompt, self._settings.classes)
        if not values.is_unset(rank):
            self._model.use_gpu(values.index("rank", rank))
        self.clear_cache()
        return self._run(scan, prompt, save=True)[1]

    def infer(
        self,
        image_file: _Path | Mapping[str, _Path],
        point: Sequence[Sequence[float]] | None = None,
        point_label: Sequence[int] | None = None,
        label_prompt: _Classes = None,
        prompt_class: _Classes = None,
        save_mask: bool = False,
        point_start: int = 0,
    ) -> "torch.Tensor":
        """Segment classes, or one clicked object, and return (1, X, Y, Z) labels on the CPU, on the input's grid.

        `point` holds (N, 3) voxel indices of the input file's own array, and `point_label` one value for each:
        1 inside, 0 outside, -1 ignored. A call whose points extend the previous call's refines its mask, and then runs
        the network only for the points from `point_start` on. Labels are uint8, or uint16 where the ids need it.
        """
        scan = scan_path(image_file, self._settings.scan.image_key)
        prompt = click_prompt(point, point_label, label_prompt, prompt_class, point_start, self._settings.classes)
        result, _ = self._run(scan, prompt, save=values.boolean("save_mask", save_mask), keep=True)
        import torch

        return torch.from_numpy(result.layers.flat)[None]

    def batch_infer_everything(
        self,
        datalist: _Path | None = None,
        basedir: _Path | None = None,
        input_dir: _Path | None = None,
        label_prompt: _Classes = None,
        input_suffix: str | None = None,
    ) -> Path:
        """Segment the scans of a `datalist` (JSON, CSV or text) or under `input_dir`. Returns the summary's path.

        `input_suffix` is a glob that picks scans in `input_dir`. Results that are complete are skipped. If any scan
        fails, the others still run, and the error comes at the end.
        """
        from ..cohort.listing import list_cohort
        from ..cohort.run import run_cohort

        prompt = class_prompt(label_prompt, self._settings.classes)
        self.clear_cache()
        with self._logged():
            listing = list_cohort(datalist, basedir, input_dir, input_suffix, self._settings)
            return run_cohort(listing, prompt, self._model)

    def classes(self, search: str | None = None) -> dict[int, str]:
        """The model's classes by id: all of them, or those whose name holds the words of `search`."""
        return self._settings.classes.search("" if search is None else str(search))

    def build_engines(self) -> None:
        """Build the TensorRT engines now, so that no scan waits for them. Fails if they cannot run."""
        with self._logged():
            self._model.build_engines()

    def clear_cache(self) -> None:
        """Forget the scan and the mask that `infer` keeps."""
        if self._session is not None:
            self._session = None
            self._model.forget()

    @property
    def backend(self) -> str:
        """What runs the network, with its device and precision. After a scan, it is what really ran."""
        with self._logged():
            return self._model.backend

    @property
    def last_seconds(self) -> dict[str, float]:
        """The last single scan's times: read, prepare, windows, restore, write, total, and load if the model loaded."""
        return dict(self._seconds)

    @cached_property
    def _model(self) -> "Model":
        from ..runtime.model import Model

        return Model(self._settings)

    def _logged(self) -> AbstractContextManager[None]:
        """A block whose messages also go to the log file."""
        self._model.check()  # Before the log creates the weights' folder.
        return logs.to_file(self._settings.output.log_file)

    def _run(self, scan: Path, prompt: Prompt, save: bool, keep: bool = False) -> tuple["Result", Path]:
        """Run one scan, which stays open with `keep`. Returns the result and the path that it has if it is saved."""
        from ..outputs.destination import label_map_path
        from ..runtime.job import Job, check_job, run_reported
        from ..volumes.read import stem_of
        from .session import Session

        label_map = label_map_path(self._settings.output, stem_of(scan))
        job = check_job(Job(scan, prompt, label_map if save else None))
        with self._logged():
            if keep:
                self._session = self._session or Session(self._model)
                result = self._session.run(job, prompt)
            else:
                result = run_reported(self._model, job)
        self._seconds = result.seconds
        return result, label_map
