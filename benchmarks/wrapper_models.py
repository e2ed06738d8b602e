"""Time FP16 engines against PyTorch in FP16, on a GPU: `python -m benchmarks.wrapper_models [NAME ...]`."""

import argparse
import copy
import sys
import tempfile
from functools import partial

import torch

from trt_wrapper import EngineError, TRTWrapper, status
from trt_wrapper.backends import BACKENDS
from trt_wrapper.calls.arguments import tensors_in
from trt_wrapper.modules.reference import relative_error

from .models import CASES, make_case
from .timer import milliseconds

COLUMNS = "Model", "Input", "PyTorch FP16, ms", "Engine, ms", "Ratio", "PyTorch's error", "Engine's error", "Build, s"


def measure(name: str, cache_dir: str) -> list[str]:
    case = make_case(name, small=False)
    inputs = [tensor.cuda() for tensor in case.inputs]
    halves = [tensor.half() if tensor.is_floating_point() else tensor for tensor in inputs]
    full, half = copy.deepcopy(case.module).cuda(), case.module.half().cuda()
    engine = TRTWrapper(half, cache_dir=cache_dir, precision="fp16", shapes=case.shapes, fallback=False)
    with torch.inference_mode():
        truth = tensors_in(full(*inputs))
        errors = [relative_error(tensors_in(module(*halves)), truth) for module in (half, engine)]
        before, after = (milliseconds(partial(module, *halves)) for module in (half, engine))
    return [
        name,
        "x".join(map(str, inputs[0].shape)),
        f"{before:.2f}",
        f"{after:.2f}",
        f"{before / after:.2f}",
        *(f"{error:.1e}" for error in errors),
        f"{status(engine)[0].build_seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--cache-dir", help="keep the engines here; by default they are built afresh")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"There is no model named {min(unknown)}. Choose from {', '.join(CASES)}.")
    try:
        BACKENDS["tensorrt"].require(torch.device("cuda"))
        torch.backends.cudnn.benchmark = True  # PyTorch gets its fastest convolutions
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {BACKENDS['tensorrt'].library()}\n")
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        with tempfile.TemporaryDirectory() as folder:
            for name in args.names or CASES:
                print(f"| {' | '.join(measure(name, args.cache_dir or folder))} |", flush=True)
    except EngineError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
