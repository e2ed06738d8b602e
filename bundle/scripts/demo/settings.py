"""The demo's settings. Quick to import, unlike the demo itself."""

from collections.abc import Mapping

from ..common.logs import log
from ..common.paths import CONFIGS
from ..config.files import read_config
from ..config.load import load_settings
from ..config.settings import Settings


def demo_settings(config_file: object, overrides: Mapping[str, str]) -> Settings:
    """Load the user's settings under the demo's own, and say which of the user's have no effect."""
    settings = load_settings(config_file, overrides, demo=True)
    unused = sorted(overrides.keys() & {*read_config(CONFIGS / "demo.yaml"), "infer#ckpt_name"})
    if unused:
        log.info("The demo has its own %s.", " and ".join(unused))
    return settings
