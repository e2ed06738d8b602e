import pytest
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.anatomy import classes
from vista3d_trt.scripts.anatomy.prompts import class_prompt
from vista3d_trt.scripts.anatomy.table import standard_table
from vista3d_trt.scripts.upstream.prompts import click_prompt

# TotalSegmentator's task `total`, by the patterns of its names.
PAIRED = """kidney adrenal_gland lung_upper_lobe lung_lower_lobe kidney_cyst subclavian_artery common_carotid_artery
brachiocephalic_vein iliac_artery iliac_vena humerus scapula clavicula femur hip gluteus_maximus gluteus_medius
gluteus_minimus autochthon iliopsoas"""
SINGLE = """spleen gallbladder liver stomach pancreas lung_middle_lobe_right esophagus trachea thyroid_gland small_bowel
duodenum colon urinary_bladder prostate sacrum heart aorta pulmonary_vein brachiocephalic_trunk atrial_appendage_left
superior_vena_cava inferior_vena_cava portal_vein_and_splenic_vein spinal_cord brain skull sternum costal_cartilages"""
SIDES = ("left", "right")
LEVELS = {"C": 7, "T": 12, "L": 5, "S": 1}
TOTAL = [
    *SINGLE.split(),
    *(f"{name}_{side}" for name in PAIRED.split() for side in SIDES),
    *(f"rib_{side}_{number}" for side in SIDES for number in range(1, 13)),
    *(f"vertebrae_{part}{number + 1}" for part, count in LEVELS.items() for number in range(count)),
]


def test_totalsegmentators_117_names_are_our_117_classes_on_the_same_sides():
    prompt = class_prompt(TOTAL)
    assert sorted(prompt.class_ids) == list(classes.EVERYTHING["CT_BODY"])
    for theirs, ours in zip(TOTAL, prompt.names, strict=True):
        assert set(ours.split()) == set(theirs.split("_")) - {"urinary"}


@pytest.mark.parametrize(
    ("group", "word", "count"),
    [
        ("ribs", " rib ", 24),
        ("ribs_left", "left rib", 12),
        ("Right Ribs", "right rib", 12),
        ("vertebrae", "vertebrae", 25),
        ("cervical_vertebrae", "vertebrae C", 7),
        ("thoracic vertebrae", "vertebrae T", 12),
        ("vertebrae_lumbar", "vertebrae L", 5),
        ("lung_left", "left lung", 2),
        ("lung_right", "right lung", 3),
        ("adrenal glands", "adrenal", 2),
        ("liver_tumor", "hepatic tumor", 1),
    ],
)
def test_a_group_stands_for_its_members(group, word, count):
    names = class_prompt(group).names
    assert len(names) == count
    assert all(word in name for name in names)


def test_a_trained_class_goes_before_a_group_of_its_name():
    assert class_prompt("vertebrae,lung_left,heart_atrium_left", standard_table(True, "MRI_BODY")).class_ids == (
        146,
        135,
        149,
    )


def test_clicks_take_such_a_name_but_no_group():
    assert click_prompt([1, 2, 3], [1], "rib_left_7", None, 0).class_ids == (69,)
    with pytest.raises(Vista3dError, match="one class and not a group"):
        click_prompt([1, 2, 3], [1], "ribs", None, 0)


def test_a_search_finds_groups_and_other_names():
    assert standard_table().search("urinary_bladder") == {15: "bladder"}
    assert list(standard_table().search("ribs")) == list(range(63, 87))


def test_a_spelling_is_suggested_only_when_it_is_near():
    assert "left kidney" in standard_table().suggest("kidny_left")
    assert standard_table().suggest("banana") == ""
