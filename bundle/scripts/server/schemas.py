"""The JSON of our own routes."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictInt

Point = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
Name = StrictInt | Annotated[str, Field(max_length=200)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Classes(Strict):
    classes: list[Name] | None = Field(
        None, description="Names, ids and groups. By default, everything.", max_length=512
    )


class Click(Strict):
    structure: Name = Field(description="A class, a structure of this scan, or a new name.")
    point: Point = Field(description="Voxel indices of the scan's own array.")
    inside: bool = Field(True, description="False for a point that lies outside the structure.")


class Choice(Strict):
    index: int = Field(description="Of the scan's `choices`, from 0.", ge=0)


class Structure(BaseModel):
    id: int
    name: str
    colour: tuple[int, int, int]


class Info(BaseModel):
    version: str
    backend: str
    demo: bool
    clicks: bool = Field(description="Whether the model takes clicks.")
    classes: list[Structure]
    suggested: list[str] = Field(description="The only classes that the demo model knows. Otherwise empty.")
    groups: dict[str, list[int]]
    outputs: list[str]
    upload_bytes: int
    keep_days: float


class Series(BaseModel):
    number: int | None
    description: str
    summary: str


class Points(BaseModel):
    structure: int
    inside: list[Point]
    outside: list[Point]


class Progress(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    state: str = Field(description="waiting, running, done, cancelled or failed.")
    done: int = Field(description="Windows.")
    total: int
    error: str | None


class Scan(BaseModel):
    id: str = Field(description="Whoever has it can see and delete the scan.")
    name: str
    dicom: bool
    choices: list[Series] = Field(description="The DICOM series, if there are several.")
    shape: list[int] | None = Field(description="Null until a series is chosen.")
    affine: list[list[float]] | None = Field(description="From voxel indices to RAS millimetres.")
    warnings: list[str]
    structures: list[Structure] = Field(description="All that were asked for or clicked, found or not.")
    points: Points | None = Field(description="Of the structure that the last step clicked on.")
    revision: int = Field(description="Rises by one with each change to the labels.")
    can_undo: bool
    can_redo: bool
    progress: Progress | None = Field(description="Of the last segmentation.")


class Change(BaseModel):
    """One line of JSON, and then runs of voxels, with the first index running fastest. XOR each run's labels with its
    value. The runs are little-endian: their number as uint32, and then a byte for each. A byte above 0 is the run's
    length, and its value is that of the run before last. For the runs whose byte is 0, all the lengths follow as
    uint16, and then all the values in `dtype`."""

    scan: Scan
    since: int = Field(description="The revision whose labels this turns into the present ones. At 0, all are 0.")
    dtype: str = Field(description="Of the labels: uint8, or uint16 for the CT+MR model.")
