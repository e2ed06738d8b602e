"""Where the bundle's own files lie."""

from pathlib import Path

_BUNDLE = Path(__file__).parents[2]
CONFIGS = _BUNDLE / "configs"
DEMO_CHECKPOINT = _BUNDLE / "models" / "demo.pt"
INSTALLED = not __name__.startswith("scripts.")
"""Whether the code runs as the installed package, and not from the bundle's folder as `python -m scripts.infer`."""
