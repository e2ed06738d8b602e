"""The editor in Python and on the command line. A stand-in click head marks a ball round each inside point."""

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import Editor, InputError
from vista3d_trt.scripts.cli.entry import run
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.editing.history import EditHistory

from tests.clicks import balls, stand_in_head
from tests.verbs import demo_model, json_in, labels_in

HU, TRUTH, AFFINE = make_phantom(0, (52, 42, 30))
IN_LIVER, IN_SPLEEN, IN_FAT = (33, 27, 20), (9, 19, 20), (24, 33, 4)


@pytest.fixture(scope="module")
def model():
    return demo_model()


@pytest.fixture(scope="module")
def scan(model):
    return model.open(HU, affine=AFFINE)


@pytest.fixture
def editor(model, scan, monkeypatch):
    stand_in_head(monkeypatch, balls)
    return model.edit(scan, TRUTH)


def test_a_lesion_lies_over_its_organ_and_leaves_no_hole(editor):
    assert editor.click("lesion", IN_LIVER) and editor.paint("hepatic tumor", [IN_LIVER], 3)
    result = editor.result()
    assert result.labels[IN_LIVER] == 200 and result.mask("hepatic tumor")[IN_LIVER]
    assert np.array_equal(result.mask("liver"), TRUTH == 1) and editor.warnings == ()
    assert editor.click("lesion", IN_LIVER, inside=False) and editor.delete("liver tumor")
    assert np.array_equal(editor.result().labels, TRUTH) and "hepatic tumor" not in editor.result().names.values()


def test_brushed_voxels_survive_clicks_on_any_structure(editor):
    editor.paint("liver", [IN_FAT], 3)
    editor.erase("spleen", [IN_SPLEEN], 2)
    before = editor.result()
    editor.click("liver", IN_FAT, inside=False)
    editor.click("stomach", IN_FAT)
    editor.click("spleen", IN_SPLEEN)
    after = editor.result()
    assert after.mask("stomach").sum() > before.mask("stomach").sum()
    assert np.array_equal(after.mask("liver"), before.mask("liver")) and after.labels[IN_SPLEEN] == 0


def test_a_name_decides_the_id_only_where_the_class_table_would_contradict_it(editor):
    editor.change("liver", name="  my   organ ")
    editor.change("spleen", name="Pancreas")
    editor.change("my organ", name="1", colour="#102030")
    result = editor.result()
    assert (result.names[200], result.names[4], result.colours) == ("1", "pancreas", {200: (16, 32, 48)})
    assert np.array_equal(result.labels, np.select([TRUTH == 1, TRUTH == 3], [200, 4], TRUTH.astype(int)))
    with pytest.raises(InputError, match="'aorta' already"):
        editor.change("1", name="AORTA")


def test_segmenting_keeps_corrections_deletions_and_a_foreign_maps_ids(model, scan):
    editor, expected = model.edit(scan), scan.segment(["liver", "spleen", "aorta"])
    editor.load((TRUTH == 6).astype(np.uint8), {1: "aorta"})
    editor.add_segmentation(expected)
    editor.delete("spleen")
    assert not editor.add_segmentation(expected)
    kept = editor.result()
    assert kept.names == {1: "aorta", 200: "liver"} and np.array_equal(kept.mask("aorta"), TRUTH == 6)
    assert editor.segment(["liver", "spleen", "aorta"], replace_corrected=True)
    assert all(np.array_equal(editor.result().mask(name), expected.mask(name)) for name in expected.names.values())


def test_loaded_structures_of_one_name_are_told_apart(editor):
    editor.load(np.minimum(TRUTH, 2), {1: "Segment", 2: "Segment"})
    editor.delete("segment (2)")
    assert np.array_equal(editor.result().labels, TRUTH == 1)


def test_any_series_of_edits_is_undone_and_redone_exactly_after_a_restart(editor, scan, tmp_path):
    def opened():
        return Editor(lambda: scan, scan.origin.settings.classes, EditHistory(tmp_path))

    rng, stored = np.random.default_rng(0), opened()
    stored.load(TRUTH)
    states = [{}, stored.history.structures]
    for step in range(60):
        names = [each.name for each in states[-1].values()]
        name = rng.choice([*names[-3:], "liver", f"new {step}"]).item()
        point = rng.integers(10, 22, 3).tolist()
        tools = [
            lambda name, point: stored.click(name, point, rng.random() < 0.7),
            lambda name, point: stored.paint(name, [point, IN_FAT], 4, hu=(-200, 120)),
            lambda name, point: stored.erase(name, [point, IN_LIVER], 5, axis=1),
            lambda name, point: stored.change(name, name=f"name {rng.integers(10**9)}", colour=point),
            lambda name, point: stored.keep_largest_piece(name),
            lambda name, point: stored.delete(name),
        ]
        if tools[rng.choice([0, 0, 0, 1, 2, 3, 4, 5] if name in names else [0, 1])](name, point):
            states.append(stored.history.structures)
        result = stored.result()
        assert all(result.mask(i).sum() == each.mask.count for i, each in states[-1].items() if each.mask)
    assert len(states) > 30
    restarted = opened()
    for state in states[:0:-1]:
        assert restarted.history.structures == state and restarted.undo()
    restarted = opened()
    for state in states[1:]:
        assert restarted.redo() and restarted.history.structures == state


def test_the_command_edits_as_python_does(editor, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    nib.save(nib.Nifti1Image(HU, AFFINE), "ct.nii.gz")
    editor.paint("liver", [IN_FAT], 3)
    command = ["edit", "ct.nii.gz", str(editor.result().save("made")), "-o", "out"]
    assert run([*command, "--delete", "spleen", "--keep-largest", "liver", "--rename", "aorta=vessel"]) == 0
    expected = np.select([TRUTH == 3, TRUTH == 6], [0, 200], TRUTH.astype(int))
    assert np.array_equal(labels_in(tmp_path / "out/ct/ct_edit.nii.gz"), expected)
    assert "vessel" in str(json_in(tmp_path / "out/ct/ct_edit.json"))
    assert run([*command, "--delete", "splen"]) == 1 and "spleen" in capsys.readouterr().err


def test_segmenting_does_not_bring_back_what_was_erased_from_a_renamed_class(model, scan):
    editor = model.edit(scan)
    editor.segment(["liver"])
    editor.erase("liver", [np.argwhere(editor.result().mask("liver")).mean(axis=0)], radius_mm=5)
    editor.change("liver", name="graft")
    corrected = editor.result().labels
    editor.segment(["liver"])
    assert np.array_equal(editor.result().labels, corrected) and list(editor.result().names.values()) == ["graft"]
    assert editor.change("graft", name="liver") and list(editor.result().names) == [1]
