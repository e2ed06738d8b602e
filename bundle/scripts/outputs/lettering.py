"""Load the font of the preview, and make any name drawable in it. Pillow's own font has little beyond ASCII."""

import unicodedata
from pathlib import Path

from PIL import ImageFont

_FONT = Path(__file__).with_name("font") / "noto-sans.ttf"
_ABSENT = "\uffff"
"""A character that no font has. Any other that is drawn like it is missing too."""


def load_font(pixels: int) -> ImageFont.FreeTypeFont:
    """Noto Sans, with Latin, Greek and Cyrillic letters."""
    return ImageFont.truetype(_FONT, pixels, layout_engine=ImageFont.Layout.BASIC)


def drawable(text: str, font: ImageFont.FreeTypeFont) -> str:
    """`text` with each character that the font lacks written as its code, so that no two names look alike."""
    missing_glyph = bytes(font.getmask(_ABSENT))

    def shown(character: str) -> str:
        if character.isprintable() and bytes(font.getmask(character)) != missing_glyph:
            return character
        return character.encode("unicode_escape").decode()

    return "".join(map(shown, unicodedata.normalize("NFC", text)))
