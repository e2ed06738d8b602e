"""A quicker import of MONAI, for a process that runs nothing but our command."""

import sys

# MONAI imports each of these that is installed, which can take longer than the scan. It does without them, as do we.
_OPTIONAL = (
    *("cucim", "cupy", "ignite", "itk", "matplotlib", "mlflow", "pandas", "polygraphy", "scipy", "skimage"),
    *("sklearn", "tensorboard", "torchvision", "transformers"),
)


def hide_optional_packages() -> None:
    if "monai" not in sys.modules:  # Edited transforms have loaded it by now, with all that they may need.
        for name in _OPTIONAL:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def reveal_optional_packages() -> None:
    """For once MONAI has loaded: other libraries take a name in `sys.modules` for a module."""
    for name in _OPTIONAL:
        if sys.modules.get(name, sys) is None:
            del sys.modules[name]
