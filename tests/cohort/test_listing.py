import json
from pathlib import Path

import pytest
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.cohort.listing import list_cohort
from vista3d_trt.scripts.config.settings import OutputSettings, Settings

from tests.volumes.scans import save_dicom

RECORD = {"format_version": 1, "input": {}, "weights": {}, "settings": {}}
RECORD["files"] = {"c_seg.nii.gz": 0, "c_masks/liver.nii.gz": 0}
DICOM = bytes(128) + b"DICM"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(*names, content=b""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def listed(datalist=None, basedir=None, input_dir=None, glob=None, output="out"):
    """Each scan and its label map, relative to the current folder."""
    listing = list_cohort(datalist, basedir, input_dir, glob, Settings(output=OutputSettings(Path(output).absolute())))
    here = Path.cwd()
    return {str(one.scan.path.relative_to(here)): str(one.label_map.relative_to(here)) for one in listing.entries}


def datalist(content, encoding="utf-8"):
    Path("list.json").write_bytes(json.dumps(content, ensure_ascii=False).encode(encoding))
    return "list.json"


def test_entries_of_fold_0_and_of_every_section_are_kept_once():
    content = {
        "labels": {"1": "liver"},
        "training": [{"image": "a.nii.gz", "fold": 0, "label": "x.nii.gz"}, {"image": ["b.nii.gz"], "fold": 1}],
        "testing": [{"image": "./a.nii.gz"}],
        "test": ["c.nii.gz"],
    }
    Path("scans").mkdir()
    assert list(listed(datalist(content), "scans")) == ["scans/a.nii.gz", "scans/b.nii.gz", "scans/c.nii.gz"]


def test_equal_names_never_share_a_label_map():
    create("in/a/ct.nii.gz", "in/b/ct.nii.gz", "in/b/ct.nrrd")
    assert listed(input_dir="in") == {
        "in/a/ct.nii.gz": "out/a/ct/ct_seg.nii.gz",
        "in/b/ct.nii.gz": "out/b/ct.nii.gz/ct.nii.gz_seg.nii.gz",
        "in/b/ct.nrrd": "out/b/ct.nrrd/ct.nrrd_seg.nii.gz",
    }


def test_scans_outside_basedir_stay_under_the_output_path(tmp_path):
    Path("base").mkdir()
    found = listed(datalist(["../x/ct.nii", str(tmp_path / "y/ct.nii")]), "base")
    mirror = Path("out", *tmp_path.parts[1:])
    assert found == {f"{name}/ct.nii": str(mirror / name / "ct/ct_seg.nii.gz") for name in "xy"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_datalist_from_windows(encoding):
    create("größe/ct.nii")
    assert list(listed(datalist({"testing": [{"image": "größe\\ct.nii "}]}, encoding))) == ["größe/ct.nii"]


def test_a_folder_gives_its_scans_of_every_format_and_none_of_our_results():
    create("in/A.NII.GZ", "in/notes.txt", "in/._A.nii.gz", "in/out/A/A_seg.nii.gz", "in/deep/er/b.nhdr")
    create("in/DICOMDIR", content=DICOM)
    save_dicom(Path("in/patient/series"))
    create("in/old/c_seg.nii.gz", "in/old/c.seg.nrrd", "in/old/c_masks/liver.nii.gz")
    create("in/old/c_seg.json", content=json.dumps(RECORD).encode())
    create("in/A.json", content=b'{"Modality": "CT"}')
    Path("in/deep/loop").symlink_to(Path("in").absolute())
    assert list(listed(input_dir="in", output="in/out")) == ["in/A.NII.GZ", "in/deep/er/b.nhdr", "in/patient/series"]


def test_a_glob_picks_scans_in_the_folder():
    create("in/a_ct.nii.gz", "in/a_label.nii.gz", "in/sub/b_ct.nii.gz")
    assert list(listed(input_dir="in", glob="*_ct.nii.gz")) == ["in/a_ct.nii.gz"]


def test_a_section_that_does_not_count_is_not_left_out_silently(study):
    study.scan("a.nii")
    assert study.outcomes(f"{datalist({'training': ['a.nii'], 'tesing': ['b.nii']})} --dry-run") == {"a.nii": "to do"}
    assert [(name, "under 'tesing'" in reason) for name, reason in study.passed_over] == [("b.nii", True)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"training": []}, "lists no scan"),
        ({"training": [{"image": "a.nii"}, {"img": "b.nii"}]}, "entry 2 of training"),
        ({"training": [{"image": ["t1.nii", "t2.nii"]}]}, "entry 1 of training"),
    ],
)
def test_a_bad_datalist_is_refused(content, message):
    with pytest.raises(Vista3dError, match=message):
        listed(datalist(content))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either datalist"),
        ({"datalist": "list.json", "input_dir": "in"}, "either datalist"),
        ({"datalist": "absent.json"}, "Cannot read the datalist"),
        ({"datalist": "in/notes.json"}, "not valid JSON"),
        ({"datalist": "list.json", "basedir": "absent"}, "basedir .* is not a folder"),
        ({"input_dir": "in"}, "holds no"),
        ({"input_dir": "in", "output": "in"}, "taken for scans"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    create("in/notes.json")
    datalist(["a.nii"])
    with pytest.raises(Vista3dError, match=message):
        listed(**arguments)
