"""Where structures usually lie in the body, by VISTA3D's class ids."""

from functools import cache
from typing import NamedTuple

from .classes import class_names, find_class

VERTEBRAE = (*range(56, 32, -1), 127)
"""The vertebrae's ids, from C1 down to S1."""
SINGLE_ORGANS = (
    *("liver", "spleen", "pancreas", "left kidney", "right kidney", "gallbladder", "stomach"),
    *("bladder", "prostate", "heart", "brain"),
)
"""The organs that are one piece, and thick enough to stay so on a coarse grid."""


class Direction(NamedTuple):
    """One of the patient's axes, and what is known along it."""

    axis: int
    """0 runs to the patient's right, 1 to the front, and 2 to the head."""
    lower: str
    """The words for lying at a lower coordinate."""
    if_reversed: str
    """What it means if most structures are in the wrong order."""
    usual: dict[str, tuple[str, ...]]
    """For a structure, those that usually lie at a lower coordinate."""


_BACK = ("spinal cord", "left autochthon", "right autochthon")
_KIDNEYS = ("left kidney", "right kidney")
_PELVIS = ("bladder", "prostate", "sacrum", "left hip", "right hip")

DIRECTIONS = (
    Direction(
        axis=0,
        lower="to the left of",
        if_reversed="The scan may be mirrored left to right",
        usual={
            "liver": ("spleen", "stomach", "left kidney", "aorta", "spinal cord"),
            "gallbladder": ("spleen", "stomach", "aorta"),
            "inferior vena cava": ("aorta",),
            "superior vena cava": ("aorta",),
            "right kidney": ("spleen", "aorta"),
            "aorta": ("spleen",),
        },
    ),
    Direction(
        axis=1,
        lower="behind",
        if_reversed="The scan may be turned front to back",
        usual={
            "sternum": ("heart", "aorta", "trachea", *_BACK),
            "heart": _BACK,
            "trachea": _BACK,
            "aorta": _BACK,
            "stomach": ("spleen", *_BACK),
            "liver": _BACK,
            "gallbladder": ("right kidney", *_BACK),
            "pancreas": (*_KIDNEYS, *_BACK),
            "bladder": ("sacrum", "left gluteus maximus", "right gluteus maximus"),
        },
    ),
    Direction(
        axis=2,
        lower="below",
        if_reversed="The scan may be upside down",
        usual={
            "brain": ("thyroid gland", "trachea", "heart"),
            "trachea": ("heart", "liver"),
            "heart": ("liver", "pancreas", *_KIDNEYS),
            "left lung lower lobe": ("pancreas", *_KIDNEYS),
            "right lung lower lobe": ("pancreas", *_KIDNEYS),
            "liver": _PELVIS,
            "spleen": _PELVIS,
            "left hip": ("left femur",),
            "right hip": ("right femur",),
        },
    ),
)


@cache
def usual_pairs(axis: int) -> tuple[tuple[int, int], ...]:
    """Pairs of class ids, of which the first usually lies at the higher coordinate on this RAS axis."""
    named = [(higher, lower) for higher, others in DIRECTIONS[axis].usual.items() for lower in others]
    if axis == 0:  # Each right structure lies to the right of its left counterpart.
        named += [(name, name.replace("right", "left")) for name in class_names().values() if "right" in name]
    ids = [(find_class(higher), find_class(lower)) for higher, lower in named]
    return tuple((higher, lower) for higher, lower in ids if higher and lower)
