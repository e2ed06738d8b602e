"""The order of a benchmark's steps. Untimed steps run side by side, and each timed one has the machine to itself."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import monai
import torch

from . import clicks, commands, cpu_window, jobs, paths, workload
from .contenders import DEFAULT, ENGINE, NEEDS_WARM_CACHES, STOCK, TRUTH, Work
from .fit import fit
from .jobs import Figures
from .timer import Worker

PATHS = "other paths"
CPU_WINDOW = "CPU window"


@dataclass(frozen=True)
class Options:
    """What to measure, from the command line."""

    scan: Path | None
    checkpoint: Path | None
    data: Path
    folder: Path
    """The folder for the scans and the weights, which a later run may reuse."""
    scratch: Path
    """The folder for files that no later run needs."""
    device: str
    patch: int
    repeats: int
    fit_steps: int
    seed: int
    interactive: bool
    """Whether to time whole commands and clicks."""
    at_scale: bool
    """Whether to time the long scan and the cohort."""
    extras: list[str]
    """Which of `PATHS` and `CPU_WINDOW` to time."""
    stages: bool
    json: Path


class Benchmark:
    """One run. Its figures go to the JSON file after each step, and a step that fails costs only its own."""

    def __init__(self, options: Options, names: list[str]) -> None:
        self._options = options
        self._names = names
        self._began = time.perf_counter()
        self._results: Figures = {"format_version": 1, "setup": {}, "pipelines": {}, "errors": []}
        # On a GPU, stock FP16's distance from stock FP32 is the yardstick, whether or not it is timed.
        self._shown = list(dict.fromkeys([STOCK, *names] if options.device == "cuda" else names))
        self._results["pipelines"] = {name: {} for name in self._shown}

    def run(self) -> Figures:
        options = self._options
        described = Worker().run(jobs.describe, options.device)
        labellers = {name: Worker() for name in {TRUTH, *self._shown} - set(self._names)}
        warmers = {name: Worker() for name in self._names if name in NEEDS_WARM_CACHES}
        work = self._make_work()
        self._results["setup"] |= described.result()

        timers = {name: Worker() for name in self._names}  # They import meanwhile.
        extras = {name: Worker() for name in options.extras}
        self._say("Stock's labels, and the rivals' engines and compiled kernels, side by side")
        labelled = {name: worker.run(jobs.label_untimed, work, name) for name, worker in labellers.items()}
        warmed = {name: worker.run(jobs.warm_up, work, name) for name, worker in warmers.items()}
        if PATHS in extras:  # If it fails, measuring that path will say why.
            Worker().run(paths.build_whole_engine, work).exception()
        truth = self._results["pipelines"][TRUTH] if TRUTH in self._names else labelled.pop(TRUTH).result()
        for name, future in (labelled | warmed).items():
            self._record(name, future.result)

        for name in self._shown:
            if name in self._names:
                self._time(work, name, timers[name])
            self._record(name, partial(self._agreement, name, truth))
        if PATHS in extras:
            self._say("The paths of other machines")
            self._record(None, lambda: {"paths": extras[PATHS].run(paths.measure, work).result()})
        if CPU_WINDOW in extras:
            self._say("One window on the CPU")
            self._record(None, lambda: {"cpu": extras[CPU_WINDOW].run(cpu_window.measure, options.patch).result()})
        self._say("Done")
        return self._results

    def _time(self, work: Work, name: str, worker: Worker) -> None:
        """All the figures of one pipeline."""
        options = self._options
        self._say(f"Timing {name}")
        if options.interactive and name in (DEFAULT, ENGINE):
            self._record(name, partial(commands.first_command, work, name))
        self._record(name, worker.run(jobs.measure, work, name, options.interactive, options.at_scale).result)
        if options.interactive and name in (DEFAULT, ENGINE):
            self._record(name, partial(commands.later_commands, work, name))
        if options.interactive and name == STOCK:
            self._record(name, partial(commands.stock_command, work))
        if options.interactive and name == DEFAULT:
            self._record(name, partial(commands.bare_start, work))
            self._record(name, partial(commands.commands_through_a_server, work))

    def _agreement(self, name: str, truth: Figures) -> Figures:
        """A pipeline's labels against stock FP32's, and its clicked mask against stock FP16's."""
        figures = self._results["pipelines"][name]
        agreement: Figures = {}
        if "labels" in figures:
            differ = workload.load(Path(figures["labels"]))[0] != workload.load(Path(truth["labels"]))[0]
            agreement |= {"differing": int(differ.sum()), "agreement": 1 - float(differ.mean())}
        stock_mask = self._results["pipelines"].get(STOCK, {}).get("click_mask")
        if name != STOCK and stock_mask and "click_mask" in figures:
            agreement["click_dice"] = clicks.dice_with_stock(Path(figures["click_mask"]), Path(stock_mask))
        return agreement

    def _make_work(self) -> Work:
        """Make the scans and the weights, but for those that the user gave or the folder holds."""
        self._say("Making the scans and the weights")
        options = self._options
        standard = workload.StandardScan(options.data, options.folder)
        checkpoint, fitting = self._weights(standard)
        scan = options.scan or standard.compressed()
        workload.central_cube(scan, 1.5 * (options.patch - 2), options.scratch / "small.nii.gz")
        if options.at_scale and DEFAULT in self._names:
            workload.lengthened(scan, 10, options.scratch / "long.nii.gz")

        setup = self._results["setup"]
        called = options.scan.name if options.scan else standard.name
        setup["scan"] = f"{called}, {workload.shape(scan)}, windows of {options.patch}"
        setup["weights"] = checkpoint.name
        if fitting is not None:
            fitting.result()
        scan, checkpoint = scan.resolve(), checkpoint.resolve()
        return Work(options.scratch, scan, checkpoint, options.device, options.patch, options.repeats, options.stages)

    def _weights(self, standard: workload.StandardScan) -> tuple[Path, Future[None] | None]:
        """The checkpoint, and the fit that is still making it, if there is one."""
        options = self._options
        if options.checkpoint is not None:
            return options.checkpoint, None
        if options.device == "cpu":
            torch.manual_seed(0)
            torch.save(monai.networks.nets.vista3d132().state_dict(), options.scratch / "seeded.pt")
            return options.scratch / "seeded.pt", None
        checkpoint = options.folder / f"fitted_to_{standard.name}_{options.fit_steps}_steps_seed_{options.seed}.pt"
        if checkpoint.exists():
            return checkpoint, None
        fitter = Worker()
        return checkpoint, fitter.run(fit, *standard.for_fitting(), options.fit_steps, options.seed, checkpoint)

    def _record(self, name: str | None, job: Callable[[], dict[str, Any]]) -> None:
        """Add a job's figures to those of the pipeline `name`, or of the whole run."""
        try:
            (self._results if name is None else self._results["pipelines"][name]).update(job())
        except Exception as error:
            self._results["errors"].append(f"{name or 'A step'} failed: {error!r}")
            self._say(f"{name or 'A step'} failed: {error.__cause__ or error}")
        self._options.json.write_text(json.dumps(self._results, indent=1) + "\n")

    def _say(self, step: str) -> None:
        print(f"[{time.perf_counter() - self._began:4.0f} s] {step}", file=sys.stderr, flush=True)
