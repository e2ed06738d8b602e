"""`vista3d evaluate`, as users run it."""

import base64
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from vista3d_trt import Vista3d
from vista3d_trt.scripts.evaluation.pictures import RESULT_COLOUR, TRUTH_COLOUR
from vista3d_trt.scripts.outputs.label_files.pairing import key_of, pair_by_name

from tests.outputs.results import with_segments
from tests.study import TINY, put, table
from tests.verbs import labels_in

AFFINE = np.diag([1.5, 1.5, 1.5, 1])
TABLE = "prediction/evaluation.csv"


def boxes(**starts):
    """Cubes of 4 voxels a side. `_3=5` puts label 3 at x = 5."""
    labels = np.zeros(TINY, np.uint8)
    for label, x in starts.items():
        labels[x : x + 4, 2:6, 2:6] = int(label[1:])
    return labels


def save(name, labels, affine=AFFINE):
    nib.save(nib.Nifti1Image(labels, affine), put(name))


def scores():
    return {(row["scan"], row["name"]): row["dice"] for row in table(TABLE)}


def test_structures_pair_by_name_and_absent_ones_are_counted_plainly(study):
    save("r.nii.gz", boxes(_1=0, _3=5, _6=10))
    save("t.nii.gz", boxes(_2=1, _3=5, _5=10))
    put(
        "dataset.json",
        b'{"labels": {"0": "background", "1": "Spleen", "2": "LIVER", "3": "kidney_left", '
        b'"4": "stomach", "5": "scar"}}',
    )
    study.run("evaluate r.nii.gz t.nii.gz --names vista3d --truth-names dataset.json")
    rows = table(TABLE)
    assert list(rows[0]) == ["scan", "name", "dice", "surface_dice", "hd95_mm", "volume_ml", "truth_volume_ml"]
    assert [list(row.values())[1:] for row in rows] == [
        ["liver", "0.75", "1.0", "1.5", "0.216", "0.216"],
        ["spleen", "0.0", "0.0", "", "0.216", "0.0"],
        ["stomach", "", "", "", "0.0", "0.0"],
        ["left kidney", "0.0", "0.0", "", "0.0", "0.216"],
    ]
    assert re.search("only the results .*: aorta", study.err) and re.search("only the truth .*: scar", study.err)
    classes = json.loads(Path("prediction/evaluation.json").read_text())["classes"]
    assert [classes["spleen"]["extra"], classes["stomach"]["in_neither"], classes["left kidney"]["missed"]] == [1, 1, 1]


def evaluated_with_ignore(study, result, truth):
    save("r.nii.gz", result)
    save("t.nii.gz", truth)
    put("dataset.json", b'{"labels": {"background": 0, "liver": 1, "spleen": 3, "ignore": 4}}')
    study.run("evaluate r.nii.gz t.nii.gz --names dataset.json --truth-names dataset.json")
    assert "Not paired" not in study.err
    return [list(row.values())[1:] for row in table(TABLE)]


def test_voxels_that_the_truth_ignores_count_on_neither_side(study):
    truth = boxes(_1=0)
    truth[2:] = 4
    rows = evaluated_with_ignore(study, boxes(_1=0, _3=8), truth)
    assert rows == [["liver", "1.0", "1.0", "0.0", "0.108", "0.108"], ["spleen", "", "", "", "0.0", "0.0"]]
    assert f"r: {1 - 2 / TINY[0]:.1%} of the voxels" in Path("prediction/evaluation.html").read_text()


def test_one_annotated_slice_is_measured_by_its_outlines(study):
    result = np.zeros(TINY, np.uint8)
    result[2:12, 2:12, 1:6] = 1
    truth = np.full(TINY, 4, np.uint8)
    truth[..., 3] = 0
    truth[4:10, 4:10, 3] = 1
    liver, _ = evaluated_with_ignore(study, result, truth)
    assert float(liver[1]) == pytest.approx(2 * 36 / 136, abs=1e-6)
    assert liver[2] == "0.0", "the outlines lie 3 mm apart all round"


def test_a_scribble_has_a_dice_and_no_surface(study):
    truth = np.full(TINY, 4, np.uint8)
    truth[2:4, 3, 3] = 1
    truth[9:13, 3, 3] = 3
    liver, spleen = evaluated_with_ignore(study, boxes(_1=1, _3=7), truth)
    assert liver[1:4] == ["1.0", "", ""] and spleen[1:4] == ["0.666667", "0.0", ""]


@pytest.mark.parametrize("names", ["vista3d", "names.json"])
def test_what_exported_labels_lack_is_still_missed(study, names):
    put("names.json", b'{"liver": 1, "spleen": 3}')
    study.scan("ct.nii.gz")
    affine = nib.load("ct.nii.gz").affine
    save("r.nii.gz", boxes(_1=0), affine)
    save("t.nii.gz", boxes(_1=0, _3=5), affine)
    study.run(f"export ct.nii.gz r.nii.gz --names {names} --outputs statistics -o once")
    study.run("export ct.nii.gz once/ct/ct_export.nii.gz --outputs statistics -o twice")
    for folder in ("once", "twice"):
        study.run(f"evaluate {folder}/ct/ct_export.nii.gz t.nii.gz --truth-names names.json")
        assert scores() == {("ct", "liver"): "1.0", ("ct", "spleen"): "0.0"}


def test_one_bad_scan_does_not_fill_the_worst_cases(study):
    truth = np.zeros(TINY, np.uint8)
    truth[2:14, 2:6, 2:6] = np.arange(3, 15)[:, None, None]
    fair = truth.copy()
    fair[2:4, 2] = 0
    for name, result in (("bad", truth * 0), ("fair", fair)):
        save(f"results/{name}.nii.gz", result)
        save(f"truth/{name}.nii.gz", truth)
    study.run("evaluate results truth --names vista3d --truth-names vista3d")
    shown = re.findall(r"</b> in (\w+), slice", Path("prediction/evaluation.html").read_text())
    assert len(shown) == 12 and shown.count("fair") == 2 and shown[-1] == "fair"


def test_a_group_in_the_truth_pairs_with_its_members(study):
    save("r.nii.gz", boxes(_5=0, _14=8))
    save("t.nii.gz", np.minimum(boxes(_5=0, _14=8), 1))
    put("names.json", b'{"kidney": 1}')
    study.run("evaluate r.nii.gz t.nii.gz --names vista3d --truth-names names.json")
    assert scores() == {("r", "kidney"): "1.0"} and "Not paired" not in study.err


def test_folders_pair_by_name_and_whatever_is_left_out_is_listed(study):
    for name in ("a", "b", "c", "<b>d"):
        study.scan(f"data/imagesTr/{name}_0000.nii.gz", seed=len(name))
    study.run("segment data/imagesTr -o out --classes liver,spleen --outputs masks,slicer")
    for name in ("a", "<b>d"):
        labels = labels_in(f"out/{name}_0000/{name}_0000_seg.nii.gz")
        save(f"data/labelsTr/{name}.nii.gz", labels if name == "a" else np.roll(labels, 2, 0))
    save("data/labelsTr/b.nii.gz", labels[1:])
    save("data/labelsTr/z.nii.gz", labels)

    study.run("evaluate out data", status=1)
    assert "Give --truth-names" in study.err and not Path(TABLE).exists()
    summary = json.loads(study.run("evaluate out data --truth-names vista3d --json", status=1))
    assert sorted(Path(path).name for path in summary["unpaired_files"]) == ["c_0000_seg.nii.gz", "z.nii.gz"]
    assert ["cropped" in cause for cause in summary["failed"].values()] == [True]
    assert {scan for scan, _ in scores()} == {"a", "'<b>d"} and scores()["a", "liver"] == "1.0"

    page = Path("prediction/evaluation.html").read_text()
    assert "&lt;b&gt;d" in page and "<b>d" not in page and "z.nii.gz" in page
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,(.*?)"', page)[1]))))
    colours = set(map(tuple, picture.reshape(-1, 3).tolist()))
    assert {RESULT_COLOUR, TRUTH_COLOUR} < colours and len(colours) > 10, "both outlines lie over the scan"


def test_a_tumour_and_its_organ_are_each_measured_whole_and_an_edited_table_is_kept(study):
    flat = Vista3d().load_result(study.scan("ct.nii.gz"), boxes(_1=0))
    (liver,) = flat.segments()
    tumour = replace(liver, class_id=26, name="hepatic tumor", level=2, mask=liver.mask & (np.arange(4) < 2))
    result = with_segments(flat, [liver, tumour])
    result.save("out", ["slicer"])
    save("liver.nii.gz", result.mask("liver").astype(np.uint8))
    study.run("evaluate out/ct/ct_seg.nii.gz liver.nii.gz --truth-names vista3d")
    assert scores() == {("ct", "liver"): "1.0", ("ct", "hepatic tumor"): "0.0"}
    put(TABLE, b"my notes")
    study.run("evaluate out/ct/ct.seg.nrrd out/ct/ct_seg.nii.gz")
    assert set(scores().values()) == {"1.0"}
    assert Path("prediction/evaluation.kept-1.csv").read_bytes() == b"my notes"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("r.nii.gz t.nii.gz", 1, "Give --names"),
        ("r.nii.gz . --names vista3d", 1, "only one is a folder"),
        ("r.nii.gz absent.nii.gz", 1, "does not exist"),
        ("r.nii.gz moved.nii.gz --names vista3d --truth-names vista3d", 1, "another place"),
        ("r.nii.gz t.nii.gz --names vista4d", 2, "vista3d, totalsegmentator"),
        ("r.nii.gz t.nii.gz --tolerance nan", 2, "millimetres"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(study, line, status, message):
    save("r.nii.gz", boxes(_1=0)), save("t.nii.gz", boxes(_1=0))
    save("moved.nii.gz", boxes(_1=0), AFFINE + np.eye(4, k=3) * 3)
    study.run(f"evaluate {line}", status=status)
    assert message in study.err and not Path("prediction").exists()


@pytest.mark.parametrize(
    ("results", "truths", "paired"),
    [
        ("s1/ct/ct_seg.nii.gz s2/ct/ct_seg.nii.gz", "s2/ct.nrrd s1/ct.nii", [1, 0]),
        ("case_1/imaging/imaging_seg.nii.gz", "case_1/segmentation.nii.gz case_2/segmentation.nii.gz", [0]),
        ("site/p7/p7_seg.nii.gz", "p7.seg.nrrd p70.nii.gz", [0]),
        ("s1/p7_seg.nii.gz", "s2/p7.nii.gz", [None]),
        ("s1/p7_seg.nii.gz s2/p7_seg.nii.gz", "p7.nii.gz", [None, None]),
        ("p7_seg.nii.gz", "p7.nii.gz p7_mask.nii.gz", [None]),
        ("p/p_a.nii.gz", "p/p_b.nii.gz", [None]),
    ],
)
def test_a_scan_is_never_paired_with_a_guess(results, truths, paired):
    items, files = ({Path(name): key_of(Path(name)) for name in names.split()} for names in (results, truths))
    pairs = pair_by_name(items, files, "result", "truth")
    assert [pairs.paired.get(item) for item in items] == [None if n is None else [*files][n] for n in paired]
