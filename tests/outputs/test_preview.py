from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from vista3d_trt.scripts.outputs.segments import default_colour
from vista3d_trt.scripts.outputs.structures import Labelled
from vista3d_trt.scripts.outputs.writers import write_outputs

from ..volumes.scans import ORIENTATIONS, reoriented, volume_of

NAMES = {1: "liver", 3: "spleen"}
SPACING = np.diag([1.0, 2.0, 5.0, 1.0])


def cube_labels():
    """A cube of 30 mm at the right, front and top of a scan of 120 mm."""
    labels = np.zeros((120, 60, 24), np.uint8)
    labels[80:110, 40:55, 16:22] = 1
    return labels


def preview(folder, labels, affine=SPACING):
    (path,) = write_outputs(
        ["preview"], Labelled.of(volume_of(None, labels * np.int16(0) + 400, affine), labels, NAMES), folder
    )
    return np.asarray(Image.open(path))


@pytest.fixture
def texts(monkeypatch):
    drawn, draw = [], ImageDraw.ImageDraw.text

    def spy(self, place, text, *arguments, **options):
        drawn.append((text, place))
        draw(self, place, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return drawn


def test_a_cube_is_square_in_each_plane_and_lies_towards_its_side_markers(tmp_path, texts):
    labels = cube_labels()
    picture = preview(tmp_path, labels)
    outlines, _ = ndimage.label((picture == default_colour(int(labels[labels > 0].min()))).all(axis=-1))
    *squares, _swatch = ndimage.find_objects(outlines)
    markers = [(text, np.array(place)) for text, place in texts if len(text) == 1]
    assert "".join(text for text, _ in markers) == "RLAP" + "RLSI" + "APSI"
    for plane, (rows, columns) in enumerate(sorted(squares, key=lambda square: square[1].start)):
        assert rows.stop - rows.start == columns.stop - columns.start == 90
        centre = np.array([columns.start + 45, rows.start + 45])
        distances = [np.linalg.norm(place - centre) for _, place in markers[4 * plane : 4 * plane + 4]]
        assert distances[0] < distances[1] and distances[2] < distances[3]
    assert len(squares) == 3
    assert {"liver", "spleen"} & {text for text, _ in texts} == {"liver"}


@pytest.mark.parametrize("index", [7, 21, 42])
def test_the_picture_does_not_depend_on_how_the_scan_is_stored(tmp_path, index):
    stored = reoriented(cube_labels(), ORIENTATIONS[index], SPACING)
    assert np.array_equal(preview(tmp_path, *stored), preview(tmp_path, cube_labels()))


def test_an_empty_result_says_so(tmp_path, texts):
    preview(tmp_path, np.zeros((4, 4, 300), np.uint8))
    assert any("empty" in text for text, _ in texts)


def test_the_scans_name_is_shown(tmp_path, texts):
    preview(tmp_path, cube_labels())
    assert texts[0][0] == "scan"


@pytest.mark.parametrize(
    ("name", "drawn"),
    [("Läsion", "Läsion"), ("La\u0308sion 2", "Läsion 2"), ("Печень Łódź", "Печень Łódź"), ("肝", r"\u809d")],
)
def test_names_keep_their_letters_or_else_show_their_codes(tmp_path, texts, name, drawn):
    labels = cube_labels()
    volume = replace(volume_of(None, labels * np.int16(0) + 400, SPACING), name=name)
    write_outputs(["preview"], Labelled.of(volume, labels, {1: name}), tmp_path)
    assert [text for text, _ in texts].count(drawn) == 2
