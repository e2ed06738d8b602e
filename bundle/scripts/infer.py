"""The entry point where VISTA3D's research scripts have it: `python -m scripts.infer`, and `InferClass`."""

import sys

__all__ = ["InferClass"]

if __name__ == "__main__":
    from .cli.entry import run_command_line

    sys.exit(run_command_line())  # Not `main`, since a notebook may run this in its own process.
else:  # The command imports it later, once it can handle Ctrl-C.
    from .upstream.infer_class import InferClass
