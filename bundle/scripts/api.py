"""The Python API."""

import os
from collections.abc import Sequence
from threading import Event
from typing import Any

from .anatomy.prompts import class_prompt
from .common.errors import InputError
from .config.load import load_settings
from .connect import model_for
from .editing.editor import Editor
from .editing.history import EditHistory
from .outputs.given import given_result
from .outputs.result import Result
from .outputs.writers import check_settings
from .runtime.job import Job, run_job
from .runtime.reading import ScanInput, read_scan
from .runtime.scan import OpenScan
from .runtime.worker import Progress

_Path = str | os.PathLike[str]


class Vista3d:
    """VISTA3D, loaded with the first scan. It writes nothing until a result is saved, and threads may share it.

    `config_file` is a path, or a list in which later files override earlier ones. Keywords override both, such as
    `trt=False`. Bad input raises `InputError`, whose message names the cause and the remedy.

    `server` is the URL of a `vista3d serve` that is to run the network, and `token` is that server's. They default to
    VISTA3D_SERVER and VISTA3D_TOKEN. An empty `server` runs the network in this process.

    An `image` is a path, a nibabel image, a SimpleITK image, a MONAI `MetaTensor`, or an (X, Y, Z) array or tensor in
    HU with `affine`, the 4x4 matrix from its indices to RAS millimetres. `name` is what saved results are called after.
    `series` picks one of several DICOM series.
    """

    def __init__(
        self,
        config_file: _Path | Sequence[_Path] | None = None,
        *,
        server: str | None = None,
        token: str | None = None,
        **overrides: Any,
    ) -> None:
        settings = load_settings(config_file, overrides)
        check_settings(settings.output)
        self._model = model_for(settings, server, token)
        self._settings = self._model.settings

    def segment(
        self,
        image: Any,
        classes: int | str | Sequence[int | str] | None = None,
        *,
        affine: Any = None,
        name: str | None = None,
        series: int | str | None = None,
        progress: Progress | None = None,
        cancel: Event | None = None,
    ) -> Result:
        """Label `classes`, by default all, on the image's own grid. `progress` and `cancel` are as for an open scan."""
        prompt = class_prompt(classes, self._settings.classes)
        job = Job(image, prompt, name=name, series=series, affine=affine, transient=False)
        return run_job(self._model, job, progress, cancel)

    def open(
        self, image: Any, *, affine: Any = None, name: str | None = None, series: int | str | None = None
    ) -> OpenScan:
        """Read and prepare an image once, for any number of prompts and clicks."""
        scan = self._model.open(image, affine=affine, name=name, series=series)
        scan.keep_ready()
        return scan

    def load_result(
        self,
        image: Any,
        labels: Any,
        *,
        names: Any = None,
        affine: Any = None,
        name: str | None = None,
        series: int | str | None = None,
    ) -> Result:
        """Turn that image's labels, a file or an array, into a result to measure or save. Loads no network.

        `names` says what the ids mean, where no record or header does: "vista3d", "totalsegmentator", the path of a
        file of names such as a dataset.json, or a dictionary. An array has by default the ids of this model's classes.
        """
        if isinstance(image, OpenScan):
            raise InputError("load_result takes the image itself, not an open scan. Give its path or its image.")
        volume, origin, _ = read_scan(ScanInput(image, name, series, affine), self._settings)
        result = given_result(volume, origin, labels, names)
        return result.cleaned() if self._settings.output.clean else result

    def edit(self, scan: OpenScan, labels: Any = None, *, names: Any = None) -> Editor:
        """Edit an open scan's structures step by step, from none or from `labels`: a result, a file or an array.

        `names` is as for `load_result`.
        """
        if not isinstance(scan, OpenScan):
            raise InputError("edit takes an open scan. Call it as model.edit(model.open(image)).")
        editor = Editor(lambda: scan, self._settings.classes, EditHistory())
        if labels is not None:
            editor.load(labels, names)
        return editor

    def classes(self, search: str = "") -> dict[int, str]:
        """The model's classes by id: all of them, or those whose name holds the words of `search`."""
        return self._settings.classes.search(search)

    @property
    def backend(self) -> str:
        """What runs the network, with its device and precision. Asking loads the model."""
        return self._model.backend
