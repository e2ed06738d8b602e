"""Our calls against the signatures in the bindings of TensorRT 10 and 11, whose libraries the tests do not have.

Install them with `pip install --no-deps --target $TENSORRT_BINDINGS/10 "tensorrt-cu13-bindings==10.*"`, and so for 11.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trt_wrapper.backends import tensorrt

#: The bindings import only if these resolve. Nothing of TensorRT runs: we read the signatures in their docstrings.
SYMBOLS = """getNvOnnxParserVersion getBuilderPluginRegistry getPluginRegistry initLibNvInferPlugins
createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
createNvOnnxParserRefitter_INTERNAL"""
PRINT_STUB = """
from mypy.stubgenc import InspectionStubGenerator
from tensorrt_bindings import tensorrt
generator = InspectionStubGenerator(tensorrt.__name__, [tensorrt.__name__], module=tensorrt)
generator.generate_module()
print(generator.output())
"""
CONTROL = "import tensorrt as trt\ntrt.Runtime(trt.Logger()).deserialize_cuda_engine(b'').create_context()\n"


def stub(bindings, major, folder):
    source = "".join(f"long {name}(void) {{ return 0; }}" for name in SYMBOLS.split())
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "links.so"], input=source, text=True, check=True
    )
    for name in "nvinfer", "nvinfer_plugin", "nvonnxparser":
        (folder / f"lib{name}.so.{major}").symlink_to("links.so")
    environment = os.environ | {"PYTHONPATH": str(bindings), "LD_LIBRARY_PATH": str(folder)}
    text = subprocess.check_output([sys.executable, "-c", PRINT_STUB], env=environment, text=True)
    return "\n".join(line for line in text.splitlines() if line != "bool: DataType" and is_python(line))


def is_python(line):
    """A few C++ signatures, none of which we use, have a required argument after an optional one."""
    try:
        return not line.lstrip().startswith("def ") or bool(ast.parse(line.lstrip()))
    except SyntaxError:
        return False


@pytest.mark.parametrize("major", [10, 11])
def test_every_call_of_ours_fits_the_bindings(tmp_path, major):
    bindings = Path(os.environ.get("TENSORRT_BINDINGS", "nowhere"), str(major)).resolve()
    if not bindings.is_dir():
        pytest.skip(f"needs the bindings in $TENSORRT_BINDINGS/{major}")
    (tmp_path / "tensorrt.pyi").write_text("# mypy: ignore-errors\n" + stub(bindings, major, tmp_path))
    (tmp_path / "control.py").write_text(CONTROL)
    for name in "builder.py", "runner.py":  # alone, so that mypy need not read PyTorch
        source = Path(tensorrt.__file__).with_name(name).read_text()
        (tmp_path / name).write_text(re.sub(r"from \.+", "from absent.", source))
    flags = [
        "--no-site-packages",
        "--ignore-missing-imports",
        "--no-error-summary",
        "--config-file=",
        "--cache-dir=/dev/null",
    ]
    files = ["builder.py", "runner.py", "control.py"]
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert [line.partition(":")[0] for line in report.stdout.splitlines()] == ["control.py"], report
