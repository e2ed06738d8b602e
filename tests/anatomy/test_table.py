"""Class tables of fine-tuned weights, and files of names."""

import json
from pathlib import Path

import pytest
from vista3d_trt import InputError, Vista3d
from vista3d_trt.scripts.anatomy.classes import EVERYTHING, class_name
from vista3d_trt.scripts.anatomy.clicking import structure_prompt
from vista3d_trt.scripts.anatomy.names import names_from
from vista3d_trt.scripts.anatomy.prompts import class_prompt
from vista3d_trt.scripts.anatomy.table import read_class_table, standard_table
from vista3d_trt.scripts.demo.phantom import ORGANS
from vista3d_trt.scripts.upstream.prompts import click_prompt

from tests.study import put, record

MINE = {"liver": 1, "thymus": 28, "stent": 133, "adrenal tumour": 200, "left kidney": 300, "right kidney": 301}


def table_of(folder, content):
    text = content if isinstance(content, str) else json.dumps(content)
    return read_class_table(put(folder / "table", text.encode()))


def test_a_table_defines_the_classes_their_groups_and_everything(tmp_path):
    table = table_of(tmp_path, MINE)
    everything = class_prompt(None, table)
    assert dict(zip(everything.names, everything.class_ids, strict=True)) == MINE
    assert everything.layers == {0: (1, 28, 133, 300, 301), 2: (200,)}
    assert class_prompt("Stent,28,kidney_left,kidneys", table).class_ids == (133, 28, 300, 301)
    for absent in ("left lung upper lobe", "lung", "spleen", 3, 2):
        with pytest.raises(InputError, match="table"):
            class_prompt([absent], table)


def test_nvidias_whole_table_keeps_its_groups_without_a_retrained_id(tmp_path):
    table = table_of(tmp_path, {name: label for label, name in (standard_table().names | {28: "thymus"}).items()})
    assert class_prompt([20], table).class_ids == class_prompt("lung", table).class_ids == (29, 30, 31, 32)
    assert not {2, 16, 20, 21} & set(table.everything)
    assert table_of(tmp_path, {"kidney": 2}).everything == (2,)


def test_clicks_name_a_fine_tuned_class_to_the_network_as_monais_training_does(tmp_path):
    table = table_of(tmp_path, MINE)
    for clicks in (
        structure_prompt([1, 2, 3], None, "stent", None, table=table).clicks,
        click_prompt([1, 2, 3], [1], "stent", None, 0, table).clicks,
    ):
        assert (clicks.class_id, clicks.prompt_class) == (133, 133)
    assert structure_prompt([1, 2, 3], None, "scar", None, table=table).class_ids == (201,)
    assert structure_prompt([1, 2, 3], None, "left lung upper lobe", None, table=table).class_ids == (201,)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"background": 0, "left kidney": "14", "Läsion": 133.0}',
        '{"name": "task", "labels": {"0": "background", "14": "left kidney", "133": "Läsion"}, "training": []}',
        '{"labels": {"background": 0, "left kidney": [14], "Läsion": 133}}',
        "id\tname\tcategory\n14\tleft kidney\tx\n133\tLäsion\n",
        'My classes\r\n\r\nName; ID\r\n"left  kidney ";14\r\n;\r\nLäsion;133\r\n',
        '# ITK-SNAP\n0 0 0 0 0 0 0 "Clear Label"\n 14 9 9 9 1 1 1 "left kidney"\n133 9 9 9 0.5 1 1 "Läsion"\n',
    ],
)
def test_names_are_read_as_other_tools_and_people_write_them(tmp_path, text):
    assert table_of(tmp_path, text).names == {14: "left kidney", 133: "Läsion"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "b": 1}', "to both 'a' and 'b'"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a": 512}', "1 to 511"),
        ('{"a": -1}', "from 0 to"),
        ('{"a": 1.5}', "whole number"),
        ('{"a": true}', "a number"),
        ('{"1": 2}', "a letter"),
        ('{"labels": {"kidney": [1, 2], "tumor": 2}}', "region"),
        ('["a"]', "list"),
        ('{"a": 1', "Cannot read"),
        ("{}", "no class"),
        ("1,liver", "headings id and name"),
        ("id,name,layer\n1,a,top", "organ, part, lesion"),
    ],
)
def test_a_faulty_table_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        table_of(tmp_path, text)
    assert str(tmp_path / "table") in str(refusal.value)


@pytest.mark.parametrize("name", ["Liver_Tumours", "liver metastases", "renal masses", "hepatocellular carcinoma"])
def test_a_lesion_of_any_name_lies_over_its_organ(tmp_path, name):
    assert class_prompt(None, table_of(tmp_path, f"id,name\n1,liver\n133,{name}")).layers == {0: (1,), 2: (133,)}


def test_a_table_may_say_which_layer_a_class_lies_in(tmp_path):
    table = table_of(tmp_path, "id,name,layer\n1,liver,\n133,stent,part\n134,liver lesion,organ")
    assert class_prompt(None, table).layers == {0: (1, 134), 1: (133,)}


def test_totalsegmentators_ids_name_our_117_classes():
    names = names_from("TotalSegmentator")
    assert sorted(names.values()) == sorted(map(class_name, EVERYTHING["CT_BODY"]))
    assert [names[label] for label in (1, 5, 31, 92)] == ["spleen", "liver", "vertebrae L1", "left rib 1"]


def test_the_table_enters_the_record_so_a_cohort_runs_again_when_it_changes(study):
    study.scan("in/ct.nii.gz")
    for names, outcome in ((MINE, "done"), (MINE, "skipped"), (MINE | {"graft": 134}, "done")):
        Path("mine.json").write_text(json.dumps(names))
        assert study.outcomes("in --set class_table=mine.json --classes 28,133") == {"in/ct.nii.gz": outcome}
    made = record("prediction/ct/ct_seg.json")
    assert (made["settings"]["class_table"], made["names"]) == (names, {"28": "thymus", "133": "stent"})
    assert study.run("classes thymus --set class_table=mine.json").split() == ["28", "thymus"]


def test_the_demo_has_a_table_of_its_own_classes():
    assert Vista3d("configs/demo.yaml", infer={"ckpt_name": "demo.pt"}).classes() == ORGANS
