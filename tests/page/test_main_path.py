"""From upload to download."""

import shutil
import zipfile

import nibabel as nib
import numpy as np
from vista3d_trt.scripts.demo.phantom import LESION_ID, make_phantom

from tests.page.driving import HU, IN_FAT, IN_LIVER, TRUTH, expect
from tests.server.running import upload
from tests.verbs import labels_in


def test_a_scan_is_segmented_corrected_and_downloaded(start, files, tmp_path):
    page, hostile = start, "<img src=x onerror=alert(1)>"
    page.set_input_files("#files", shutil.copy(files / "ct.nii.gz", tmp_path / "my & ct.nii.gz"))
    expect(page.locator("#scan-name")).to_have_text("my & ct")
    for words in ("liver", "kidney_left"):
        page.keys("/")
        page.fill("#search", words)
        page.press("#search", "Enter")
    page.click("#segment")
    expect(page.locator("#structures li")).to_have_count(2)
    segmented = page.labels()
    page.shows("#structures", f"liver{(segmented == 1).sum() * 1.6 * 1.6 * 2 / 1000:.1f} mL")
    assert (segmented == 1)[TRUTH == 1].mean() > 0.8 and page.is_coloured(IN_LIVER) and not page.is_coloured(IN_FAT)

    page.keys("n")
    page.fill("#target", hostile)
    page.press("#target", "Enter")
    page.click_on(IN_LIVER)
    page.shows("#readout", f"{hostile} in liver · {HU[IN_LIVER]} HU · voxel {str(IN_LIVER)[1:-1]}")
    page.keys("b")
    page.click_on(IN_FAT)
    page.mouse.wheel(0, 100)
    page.shows("#axial .strip", "15 of 30")
    page.keys("ArrowUp", "Control+z")
    assert page.labels()[IN_FAT] == 0 and not page.is_coloured(IN_FAT)

    page.get_by_label("Show liver").uncheck()
    page.reload()
    expect(page.get_by_label("Show liver")).not_to_be_checked()
    page.click("#redo")
    assert page.labels()[IN_FAT] == 200 and page.is_coloured(IN_FAT)
    download = page.download("nii.gz")
    download.save_as(saved := tmp_path / download.suggested_filename)
    labels = labels_in(saved)
    assert saved.name == "my & ct_seg.nii.gz" and labels[IN_LIVER] == labels[IN_FAT] == 200
    assert np.array_equal(labels[labels != 200], segmented[labels != 200])


def test_masks_hold_overlapping_structures_whole_and_have_their_own_file_name(page, tmp_path):
    page.work_on("lesion", "inside")
    page.click_on(IN_LIVER)
    masks, statistics = page.download("masks"), page.download("statistics")
    assert (masks.suggested_filename, statistics.suggested_filename) == ("ct_masks.zip", "ct_statistics.zip")
    with zipfile.ZipFile(masks.path()) as archive:
        archive.extractall(tmp_path)
    assert np.array_equal(labels_in(tmp_path / "ct_masks/liver.nii.gz"), TRUTH == 1)
    assert labels_in(tmp_path / "ct_masks/lesion.nii.gz")[IN_LIVER]
    page.click("#show-downloads")
    expect(page.locator("#downloads")).not_to_contain_text("dicom_seg")


def test_the_demo_finds_its_lesion_with_one_click(tab):
    truth = make_phantom(0, label_lesion=True)[1] == LESION_ID
    tab.reset()
    tab.click("#phantom")
    tab.shows("#axial .strip", "31 of 60")
    tab.work_on("lesion", "inside")
    middle = np.argwhere(truth).mean(axis=0).round().astype(int)
    tab.click_on(middle, truth.shape)
    found = tab.labels() == 200
    assert found[truth].mean() > 0.55 and found.sum() < 3 * truth.sum(), "with some bone, but not the whole vertebra"


def test_the_demo_adds_a_lesion_in_each_organ_and_deleting_it_leaves_no_hole(tab, http, tmp_path):
    hu, truth, affine = make_phantom(0)
    nib.save(nib.Nifti1Image(hu, affine), tmp_path / "ct.nii")
    address = upload(http, tmp_path / "ct.nii")
    label_map = {"file": ("truth.nii", nib.Nifti1Image(truth, affine).to_bytes())}
    http.put(f"{address}/labels", files=label_map, data={"names": "vista3d"}).raise_for_status()
    tab.reset()
    tab.open(address)
    tab.work_on("lesion", "inside")
    for name, class_id in {"liver": 1, "spleen": 3, "aorta": 6, "stomach": 12}.items():
        middle = np.argwhere(truth == class_id).mean(axis=0).round().astype(int)
        tab.get_by_label("Axial slice").fill(str(middle[2]))
        tab.click_on(middle, truth.shape)
        tab.shows("#readout", f"lesion in {name}")
        assert (truth[tab.labels() == 200] == class_id).mean() > 0.5
        tab.edit_structure("lesion", "Delete it")
        assert np.array_equal(tab.labels(), truth)
