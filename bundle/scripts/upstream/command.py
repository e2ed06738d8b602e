"""The command line of the research scripts: settings as flags, then a verb of `InferClass`."""

from collections.abc import Sequence

from ..anatomy.listing import class_line
from ..common import logs, values
from ..common.errors import INTERRUPTED, Vista3dError
from ..common.imports import import_nibabel
from ..common.logs import log
from ..common.paths import CONFIGS
from ..config.load import load_settings
from ..demo.settings import demo_settings
from ..version import __version__
from .arguments import Command, parse_command
from .infer_class import InferClass

_HELP = """\
The verbs of VISTA3D's research scripts. `{program} --help` describes the other commands.

usage: {program} [SETTINGS] [- VERB [ARGUMENTS]]

verbs:
  (none)                  Run the demo: a generated phantom and a small model. Downloads nothing.
  infer_everything        Write a label map.
                            --image_file PATH [--label_prompt CLASSES] [--rank GPU]
  infer                   Segment classes, or one object by clicks.
                            --image_file PATH [--label_prompt CLASSES] [--point VOXELS --point_label LABELS]
                            [--prompt_class CLASS] [--point_start N] [--save_mask true]
  batch_infer_everything  Segment a cohort, skipping what is complete.
                            --datalist JSON [--basedir DIR] | --input_dir DIR [--input_suffix GLOB]
                            [--label_prompt CLASSES]
  classes [WORDS]         List or search the classes.
  build_engines           Build the TensorRT engines ahead of the first scan.
  clear_cache             Forget the kept scan. Of use in Python only.

settings: any key of {config}, such as
  --config_file FILES       One file or a list; later ones override earlier ones
  --trt false               Run through PyTorch, not TensorRT
  --device DEVICE           auto, cpu, cuda or cuda:N
  --bundle_root DIR         The folder that holds model.pt
  --infer#ckpt_name FILE    Other weights
  --infer#output_path DIR   Where results go
  --patch_size SIZES        The window, in voxels
  --overlap FRACTION        Of neighbouring windows
  --outputs KINDS           Such as masks, statistics, preview
  --series TEXT             Which series of a DICOM folder

examples:
  {program}
  {program} - infer_everything --image_file scan.nii.gz
  {program} --trt false - infer_everything --image_file dicom_folder --label_prompt "[spleen,kidney]"
  {program} - infer --image_file scan.nii.gz --point "[[128,128,16]]" --point_label "[1]" --save_mask true
  {program} --outputs statistics - batch_infer_everything --input_dir scans
  {program} - classes rib
"""


def run_verb(argv: Sequence[str], program: str) -> int:
    """Carry out a command line and return its exit status. `program` is what the help calls the command."""
    if "--help" in argv or "-h" in argv:
        print(_HELP.format(program=program, config=CONFIGS / "infer.yaml"), end="")
        return 0
    if "--version" in argv:
        print(f"vista3d-trt {__version__}")
        return 0
    with logs.to_console():
        try:
            _carry_out(parse_command(argv))
        except (Vista3dError, OSError) as error:
            log.error("%s", error)
            return 1
        except KeyboardInterrupt:
            log.error(INTERRUPTED)
            return 130
    return 0


def _carry_out(command: Command) -> None:
    import_nibabel()
    overrides = dict(command.settings)
    config_file = overrides.pop("config_file", None)
    if command.verb is None:
        settings = demo_settings(config_file, overrides)
        from ..demo.run import run_demo

        run_demo(settings)
        return
    model = InferClass(config_file, **overrides)
    outcome = getattr(model, command.verb)(**command.arguments)
    if command.verb == "classes":
        table = load_settings(config_file, overrides).classes
        log.info("%s", "\n".join(class_line(class_id, table) for class_id in outcome))
    elif command.verb == "build_engines":
        log.info("The engines are built. Backend: %s", model.backend)
    elif command.verb == "infer" and not values.boolean("save_mask", command.arguments.get("save_mask", False)):
        log.info("Nothing was written. Add --save_mask true to keep the mask.")
