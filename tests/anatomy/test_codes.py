import re
from pathlib import Path

from pydicom.sr.codedict import CONCEPTS, codes
from vista3d_trt.scripts.anatomy.classes import class_names
from vista3d_trt.scripts.anatomy.codes import TISSUE, ClassCodes, class_codes

TABLE = {class_id: class_codes(name) for class_id, name in class_names().items()}
USED = {code for found in TABLE.values() for code in found if code}


def has_check_digit(value):
    """Verhoeff's, which ends every SNOMED CT id: a product in the symmetry group of the pentagon."""
    total = 0
    for place, digit in enumerate(map(int, reversed(value))):
        for _ in range(place % 8):
            digit = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)[digit]
        total = (total + (digit if total < 5 else -digit)) % 5 + 5 * ((total < 5) != (digit < 5))
    return total == 0


def test_every_code_has_its_check_digit_and_means_what_the_dicom_standard_says():
    meanings = {}
    for entries in CONCEPTS["SCT"].values():
        for value, (meaning, _) in entries.items():
            meanings.setdefault(value, []).append(meaning.lower())
    assert not has_check_digit("10200005")
    for code in USED:
        assert has_check_digit(code.value), code
        assert any(code.meaning.lower() in meaning for meaning in meanings.get(code.value, [code.meaning.lower()])), (
            code
        )
    assert sum(code.value not in meanings for code in USED) == 19
    assert {found.category.value for found in TABLE.values()} <= {
        code.value for code in codes.cid7150.concepts.values()
    }


def test_every_side_in_a_name_is_in_the_codes():
    for class_id, found in TABLE.items():
        coded = f"{found.type.meaning} {found.side.meaning if found.side else ''}"
        assert re.findall("left|right", coded.lower()) == re.findall("left|right", class_names()[class_id].lower())


def test_the_docs_list_the_classes_with_a_generic_code():
    page = (Path(__file__).parents[2] / "docs" / "pacs.md").read_text()
    cells = re.findall(r"^\| ([\d–, ]+) \|", page.partition("### Generic codes")[2], re.MULTILINE)  # noqa: RUF001
    spans = [re.findall(r"\d+", span) for cell in cells for span in cell.split(",")]
    listed = {class_id for span in spans for class_id in range(int(span[0]), int(span[-1]) + 1)}
    assert listed == {class_id for class_id, found in TABLE.items() if found.type == TISSUE}


def test_codes_follow_the_name():
    assert class_codes("Spleen").type.meaning == "Spleen"
    assert class_codes("kidney_left").side.meaning == "Left"
    assert class_codes("lesion 2") == class_codes("class 1") == ClassCodes()
