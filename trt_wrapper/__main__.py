"""`python -m trt_wrapper`: check the installation, and list or prune the cache."""

import argparse
import importlib.metadata
import logging
import sys
import tempfile
import textwrap
import time
from datetime import datetime
from pathlib import Path

import torch

from . import EngineError, TRTWrapper, tensorrt_installation
from .backends import BACKENDS
from .engines.cache import Cache


def check() -> int:
    """Build and run a small engine with each backend. The exit status is 0 if TensorRT can."""
    print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda or 'absent'}")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("onnx", "onnxscript")))
    gpu = torch.cuda.is_available()
    print(f"GPU: {torch.cuda.get_device_name() if gpu else 'none'}")
    print(f"The TensorRT package for these: {tensorrt_installation().requirement}")
    print(f"Cache: {Cache(None).folder}")
    show_reports(Cache(None))
    tensorrt_runs = _try_backend("tensorrt", "cuda" if gpu else "cpu")
    for backend in ("onnxruntime", "tvm"):
        _try_backend(backend, "cpu")
    return 0 if tensorrt_runs else 1


def _try_backend(backend: str, device: str) -> bool:
    name = backend
    try:
        name = BACKENDS[backend].library()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            wrapper = TRTWrapper(torch.nn.Conv2d(8, 8, 3).eval(), cache_dir=folder, backend=backend, fallback=False)
            wrapper(torch.rand(1, 8, 16, 16, device=device))
    except (EngineError, torch.OutOfMemoryError) as error:
        print(f"{name}: engines cannot run here. {error}")
        return False
    print(f"{name}: engines build and run on {device}.")
    return True


def _describe(cache: Cache, path: Path) -> tuple[str, str | None]:
    """One line about an engine or a remembered failure, and the report of its repair or failure, if it has one."""
    entry = cache.read(path.name)
    stat = path.stat()
    line = f"{path.name[:12]}  {datetime.fromtimestamp(stat.st_mtime):%Y-%m-%d}  {stat.st_size / 1e6:7.1f} MB  "
    if entry is None:
        return f"{line}damaged", None
    line += "{module}  {precision}  {library}  {signature}".format_map(entry.header)
    report = entry.header.get("report")
    if path.suffix == ".failed":
        report = f"failed: {entry.header['failure']}"
    return line, report and textwrap.indent(report, "    ")


def show_reports(cache: Cache) -> None:
    """Print the entries that needed a repair or failed."""
    for path in cache.files(".engine", ".failed"):
        line, report = _describe(cache, path)
        if report:
            print(line, report, sep="\n")


def show(cache: Cache) -> None:
    """Print every engine and remembered failure."""
    for path in cache.files(".engine", ".failed"):
        print(*filter(None, _describe(cache, path)), sep="\n")
    size = sum(path.stat().st_size for path in cache.files())
    print(f"{len(cache.files('.engine'))} engines, {size / 1e6:.1f} MB in {cache.folder}")


def prune(cache: Cache, days: float, failed: bool) -> None:
    """Remove entries, with the files that belong to them. Other files in the folder are left alone."""
    files = cache.files()
    cutoff = time.time() - days * 86400
    in_use = {_key(path) for path in files if path.stat().st_mtime > cutoff}
    doomed = cache.files(".failed") if failed else [path for path in files if _key(path) not in in_use]
    size = sum(path.stat().st_size for path in doomed)
    for path in doomed:
        path.unlink(missing_ok=True)
    print(f"Removed {len(doomed)} files, {size / 1e6:.1f} MB, from {cache.folder}")


def _key(path: Path) -> str:
    return path.name.partition(".")[0]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m trt_wrapper", description="With no verb, show what is installed and whether engines run here."
    )
    verbs = parser.add_subparsers(dest="verb")
    listing = verbs.add_parser("list", help="show the cached engines and the remembered failures")
    pruning = verbs.add_parser("prune", help="remove entries that have not been used for 30 days")
    which = pruning.add_mutually_exclusive_group()
    which.add_argument("--days", type=float, default=30, help="remove entries unused for this long")
    which.add_argument("--all", dest="days", action="store_const", const=0, help="remove every entry")
    which.add_argument("--failed", action="store_true", help="forget the remembered failures, and keep the engines")
    for verb in (listing, pruning):
        verb.add_argument("--cache-dir", type=Path, help="the folder, if it is not the default")
    args = parser.parse_args(words)
    if args.verb is None:
        return check()
    if args.cache_dir and not args.cache_dir.expanduser().is_dir():
        parser.error(f"{args.cache_dir} is not a folder. Give the cache_dir that the wrapper was given.")
    if args.verb == "prune" and not args.days >= 0:
        parser.error(f"--days is {args.days:g}. Give 0 or more.")
    try:
        if args.verb == "list":
            show(Cache(args.cache_dir))
        else:
            prune(Cache(args.cache_dir), args.days, args.failed)
    except OSError as error:
        parser.exit(1, f"Cannot {args.verb} {error.filename}: {error.strerror}. Check the folder's permissions.\n")
    return 0


if __name__ == "__main__":
    logging.getLogger("trt_wrapper").setLevel(logging.ERROR)  # an engine as small as the check's is bound to be slow
    sys.exit(main())
