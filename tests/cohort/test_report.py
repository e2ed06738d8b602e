import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from vista3d_trt.scripts.cohort.report import Row, find_suspects, write_page

from tests.study import put, table

AWKWARD = "=<img src=x onerror=alert(1)> & #1 50%"


def row(name, volumes, cut=()):
    structures = [
        {
            "class_id": n,
            "name": f"organ {n}",
            "voxels": round(volume * 100),
            "volume_ml": volume,
            "touches_edge": n in cut,
        }
        for n, volume in enumerate(volumes, start=1)
    ]
    return Row(name, f"/scans/{name}", "done", (), {"structures": structures})


@pytest.fixture(scope="module")
def thousand():
    volumes = np.random.default_rng(0).uniform(900, 1100, (1000, 117)).round(1)
    volumes[7, 0], volumes[8], volumes[9, 1], volumes[10, 0] = 5000, 0, 0, 10
    rows = [row(f"P{index}", values.tolist(), cut=[1] * (index == 10)) for index, values in enumerate(volumes)]
    rows[11] = Row("P11", "/scans/P11", "failed", ["</script><b>cut short"])
    return rows


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(offline=True), []
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda cause: trouble.append(cause))
    yield page
    page.close()
    assert trouble == []


def test_only_what_stands_out_is_a_suspect_and_a_cut_off_volume_is_no_outlier(thousand):
    kinds = {index: [finding.kind for finding in found] for index, found in enumerate(find_suspects(thousand)) if found}
    assert kinds == {7: ["outlier"], 8: ["empty"], 9: ["missing"], 10: ["cut off"], 11: ["failed"]}


def test_a_few_scans_set_no_norm():
    assert find_suspects([row("a", [1.0]), row("b", [1.1]), row("c", [90.0])]) == [[], [], []]


def test_a_scan_with_a_warning_is_among_those_to_check_first(page, tmp_path):
    warned = replace(row("b", [1.0]), notes=["The scan may be cut short."])
    write_page([row("a", [1.0], cut=[1]), warned, row("c", [1.0])], tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#suspects li").all_text_contents() == [
        "b warning The scan may be cut short.",
        "a cut off organ 1",
    ]


def test_odd_anatomy_comes_first_series_filter_and_absent_classes_are_folded(page, tmp_path):
    rows = [row(name, [1.0, 0.0]) for name in "abc"]
    for each, description in zip(rows, ["venous", "<b>arterial", "venous"], strict=True):
        each.statistics["series_description"] = description
    rows[0] = replace(rows[0], notes=["A warning."])
    rows[2] = replace(rows[2], findings=["The scan may be mirrored."])
    write_page(rows, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#suspects li").first.text_content() == "c anatomy The scan may be mirrored."
    assert page.locator("tbody td:nth-child(2)").all_inner_texts() == ["venous", "<b>arterial", "venous"]
    page.select_option("#series", "venous")
    assert page.locator("tbody td:first-child").all_text_contents() == ["a", "c"]
    assert page.locator(".plot, #structure option").all_text_contents() == ["organ 1", "organ 1"]
    assert page.get_by_text("1 class that no scan has").is_visible() and page.get_by_text("organ 2").is_hidden()


def test_the_report_of_1000_scans_opens_sorts_filters_and_plots(page, thousand, tmp_path):
    write_page(thousand, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    names = page.locator("tbody td:first-child")
    assert names.all_text_contents() == [f"P{index}" for index in range(1000)]
    assert page.locator("#suspects a").all_text_contents() == ["P11", "P8", "P7", "P9", "P10"]
    assert "</script><b>cut short" in page.locator("#suspects li").first.text_content()

    volume = page.locator("th", has_text="Volume")
    volume.click()
    assert [names.all_text_contents()[index] for index in (0, 1, -2, -1)] == ["P8", "P10", "P7", "P11"]
    volume.click()
    assert names.first.text_content() == "P7"
    page.fill("#filter", "FAILED")
    assert names.all_text_contents() == ["P11"]

    plot = page.locator("canvas").first
    plot.click(position={"x": plot.bounding_box()["width"] - 6, "y": 12})
    assert page.locator("tr:target td").first.text_content() == "P7"


def test_a_real_cohort_gets_previews_and_a_wide_table_and_names_stay_text(page, study):
    study.scan(f"in/{AWKWARD}.nii.gz"), put("in/bad.nii.gz", b"no scan"), put("in/P3.rar", b"packed")
    study.run("segment in --classes liver,left_kidney --outputs report", status=1)
    shutil.move("prediction", "moved")
    page.goto(Path("moved/report.html").absolute().as_uri())
    cells = page.locator("tbody td:is(:nth-child(1), :nth-child(3))").all_text_contents()
    assert cells == [f"{AWKWARD}.nii.gz", "done", "bad.nii.gz", "failed", "P3.rar", "passed over"]
    page.wait_for_function("document.images.length === 1 && document.images[0].naturalWidth > 300")

    wide, long = table("moved/report.csv"), table("moved/statistics.csv")
    assert [line["outcome"] for line in wide] == ["done", "failed", "passed over"]
    assert [wide[0]["liver_volume_ml"], wide[0]["left_kidney_volume_ml"]] == [line["volume_ml"] for line in long]
    assert wide[1]["liver_volume_ml"] == ""
