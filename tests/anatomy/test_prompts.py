import numpy as np
import pytest
import torch
from vista3d_trt import InferClass, Vista3dError
from vista3d_trt.scripts.anatomy.classes import class_names, find_class
from vista3d_trt.scripts.anatomy.prompts import Clicks, class_prompt
from vista3d_trt.scripts.anatomy.table import standard_table
from vista3d_trt.scripts.upstream.prompts import click_prompt


def clicked(point="[[1,2,3],[4,5,6]]", point_label="[1,0]", label_prompt=None, prompt_class=None, point_start=0):
    return click_prompt(point, point_label, label_prompt, prompt_class, point_start)


def test_everything_is_117_classes_without_upstreams_stray_133():
    prompt = class_prompt(None)
    assert (len(prompt.class_ids), max(prompt.class_ids), prompt.warnings) == (117, 127, ())
    assert not {2, 16, 18, 20, 21, 23, 27} & set(prompt.class_ids)


@pytest.mark.parametrize(
    ("value", "ids"),
    [
        (1, (1,)),
        ("[1]", (1,)),
        ("liver", (1,)),
        ("[spleen,kidney]", (3, 5, 14)),
        ("['Left Kidney', \"RIGHT_kidney\", 14]", (14, 5)),
        (["leftrib1", "vertebrae-l5"], (63, 33)),
        (np.array([3, 1]), (3, 1)),
        ([[20]], (28, 29, 30, 31, 32)),
    ],
)
def test_ids_names_and_groups_give_class_ids(value, ids):
    assert class_prompt(value).class_ids == ids


def test_bone_includes_the_first_sacral_vertebra():
    assert set(class_prompt("bone").class_ids) == {*range(33, 57), *range(63, 98), 114, 120, 122, 127}


def test_every_name_finds_its_own_class():
    assert [find_class(name) for name in class_names().values()] == list(range(1, 346))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("livr", "no class 'livr'. The nearest are: liver"),
        ("kidny_left", "nearest are: left kidney"),
        ("[1,18]", r"not trained on rectum \(18\). Give it with points"),
        ("left atrium", "ctmr.yaml"),
        (400, "not trained on id 400"),
        (0, "from 1 to 511"),
        ("1 3", "must be a number"),
        (1.5, "whole number"),
        (True, "must be a number"),
        ("[]", "empty"),
    ],
)
def test_an_unknown_or_untrained_class_never_gets_an_id(value, message):
    with pytest.raises(Vista3dError, match=message):
        class_prompt(value)


def test_only_classes_of_one_layer_compete():
    assert class_prompt("[26, liver, 25, spleen]").layers == {0: (1, 3), 1: (25,), 2: (26,)}
    for modality in ("CT_BODY", "MRI_BODY", "MRI_BRAIN"):
        assert len(class_prompt(None, standard_table(True, modality)).layers) == 1
    assert class_prompt([28, 135, 1], standard_table(True, "CT_BODY")).layers == {-1: (135,), 0: (28, 1)}


@pytest.mark.parametrize(("modality", "count"), [("CT_BODY", 117), ("MRI_BODY", 50), ("MRI_BRAIN", 132)])
def test_everything_depends_on_the_modality(modality, count):
    prompt = class_prompt(None, standard_table(True, modality))
    assert len(prompt.class_ids) == len(prompt.names) == count


def test_the_ctmr_model_needs_a_modality_and_refuses_clicks():
    with pytest.raises(Vista3dError, match="needs the setting modality"):
        class_prompt([1], standard_table(ctmr=True))
    with pytest.raises(Vista3dError, match="takes no clicks"):
        click_prompt([[1, 2, 3]], [1], None, None, 0, standard_table(True, "CT_BODY"))


def test_classes_lists_and_searches_the_models_own_table():
    assert len(InferClass().classes()) == 132
    assert len(InferClass("configs/ctmr.yaml").classes()) == 345
    assert InferClass().classes("kidney_LEFT") == {14: "left kidney", 116: "left kidney cyst"}
    assert InferClass().classes(3) == {3: "spleen"}
    with pytest.raises(Vista3dError, match="nearest are: spleen"):
        InferClass().classes("splene")


@pytest.mark.parametrize(
    "point",
    [
        "[[1,2,3],[4,5.5,6]]",
        "[(1, 2, 3), (4, 5.5, 6)]",
        np.array([[[1, 2, 3], [4, 5.5, 6]]]),
        [np.array([1, 2, 3]), torch.tensor([4, 5.5, 6])],
    ],
)
def test_every_spelling_of_points(point):
    assert clicked(point, np.array([[1, -1]])).clicks == Clicks(((1, 2, 3), (4, 5.5, 6)), (1, -1))


@pytest.mark.parametrize("class_id", [23, 24, 25, 26, 27, 57, 128])
@pytest.mark.parametrize("argument", ["label_prompt", "prompt_class"])
def test_special_classes_get_their_own_click_labels(argument, class_id):
    prompt = clicked([[0, 0, 0]] * 4, [1, 0, -1, 3], **{argument: [class_id]})
    assert prompt.clicks.labels == (3, 2, -1, 3)


def test_other_classes_keep_their_click_labels():
    assert clicked(label_prompt="lung tumor").clicks.labels == (3, 2)
    assert clicked(label_prompt=28).clicks.labels == (1, 0)


def test_an_untrained_id_is_found_by_its_clicks_alone():
    clicks = clicked(label_prompt=200).clicks
    assert (clicks.class_id, clicks.prompt_class, clicks.foreground) == (None, 200, 200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"point_label": "[1]"}, "point has 2 and point_label has 1"),
        ({"point_label": None}, "point_label has 0"),
        ({"point_label": "[1,4]"}, "point_label must be from -1 to 3"),
        ({"point": "[[1,2],[3,4]]"}, "point must be"),
        ({"point": "[[1,2,x],[3,4,5]]"}, "point must be a number"),
        ({"point": "[[1,2,3"}, "brackets"),
        ({"point": []}, "point must be"),
        ({"point": None}, "point_label needs point"),
        ({"point_start": 2}, "point_start must be"),
        ({"label_prompt": "[1,3]"}, "one class"),
        ({"label_prompt": "kidney"}, "one class"),
    ],
)
def test_bad_clicks_are_refused_by_name(arguments, message):
    with pytest.raises(Vista3dError, match=message):
        clicked(**arguments)
