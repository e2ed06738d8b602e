"""The font of our pictures. Pillow's own has next to no letters beyond ASCII."""

import unicodedata
from pathlib import Path

from PIL import ImageFont

_FONT = Path(__file__).with_name("font") / "noto-sans.ttf"
_ABSENT = "\uffff"
"""No font has this character, so it is drawn as every missing one is."""


def load_font(pixels: int) -> ImageFont.FreeTypeFont:
    """Noto Sans, with Latin, Greek and Cyrillic letters."""
    return ImageFont.truetype(_FONT, pixels, layout_engine=ImageFont.Layout.BASIC)


def drawable(text: str, font: ImageFont.FreeTypeFont) -> str:
    """`text` with each character that the font lacks written as its code, so that no two names look alike."""
    missing = bytes(font.getmask(_ABSENT))

    def shown(character: str) -> str:
        if character.isprintable() and bytes(font.getmask(character)) != missing:
            return character
        return character.encode("unicode_escape").decode()

    return "".join(map(shown, unicodedata.normalize("NFC", text)))
