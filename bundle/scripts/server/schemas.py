"""The JSON of our own routes."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictInt

Point = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
Name = StrictInt | Annotated[str, Field(max_length=200)]


class Strict(BaseModel):
    """A request body that refuses unknown fields."""

    model_config = ConfigDict(extra="forbid")


class Classes(Strict):
    """What to segment."""

    classes: list[Name] | None = Field(
        None, description="Names, ids and groups. By default, everything.", max_length=512
    )
    replace_corrected: bool = Field(False, description="True replaces structures that a user has corrected, too.")


class Click(Strict):
    """One point on a structure."""

    structure: Name = Field(description="An id, or the name of a class, of a structure of this scan or of a new one.")
    point: Point = Field(description="Voxel indices of the scan's own array.")
    inside: bool = Field(True, description="False for a point that lies outside the structure.")


class Stroke(Strict):
    """One stroke of the brush or the eraser."""

    structure: Name = Field(description="As for a click.")
    points: list[Point] = Field(description="Voxel indices, joined by straight lines.", min_length=1, max_length=20_000)
    radius_mm: FiniteFloat
    axis: StrictInt | None = Field(None, description="The array axis across whose slice a disc moves. Null is a ball.")
    erase: bool = False
    hu: tuple[FiniteFloat, FiniteFloat] | None = Field(None, description="The lowest and highest value that changes.")


class StructureChange(Strict):
    """A structure's new name or colour."""

    name: str | None = Field(None, max_length=200)
    colour: tuple[StrictInt, StrictInt, StrictInt] | None = Field(None, description="Red, green and blue, to 255.")


class Ids(Strict):
    """The ids of stored scans."""

    ids: list[Annotated[str, Field(pattern=r"^\w{1,64}$")]] = Field(max_length=1000)


class Choice(Strict):
    """Which DICOM series of an upload is meant."""

    index: int = Field(description="Of the scan's `choices`, from 0.", ge=0)


class Structure(BaseModel):
    """A class of the model, or a structure of a scan."""

    id: int
    name: str
    colour: tuple[int, int, int]
    level: int = Field(
        default=0, description="Of its layer. Higher levels lie on top; within one, structures share no voxel."
    )
    corrected: bool = Field(default=False, description="Whether it holds a user's work, which a segmentation keeps.")


class Info(BaseModel):
    """The server's model, classes and limits."""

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
    """One DICOM series of an upload."""

    number: int | None
    description: str
    summary: str
    patient: str = Field("", description="The patient's ID, after a number if the upload holds several patients.")
    date: str = Field("", description="YYYY-MM-DD, if the header has it.")


class Points(BaseModel):
    """The clicks so far on one structure, as voxel indices."""

    structure: int
    inside: list[Point]
    outside: list[Point]


class Progress(BaseModel):
    """How far a segmentation has come."""

    model_config = ConfigDict(from_attributes=True)

    state: str = Field(description="waiting, running, done, cancelled or failed.")
    done: int = Field(description="Windows.")
    total: int
    error: str | None


class Scan(BaseModel):
    """A stored scan and its structures, without their voxels."""

    id: str = Field(description="Whoever has it can see and delete the scan.")
    name: str
    dicom: bool
    choices: list[Series] = Field(description="The DICOM series, if there are several.")
    series: Series | None = Field(description="The DICOM series that was read.")
    shape: list[int] | None = Field(description="Null until a series is chosen.")
    affine: list[list[float]] | None = Field(description="From voxel indices to RAS millimetres.")
    warnings: list[str]
    structures: list[Structure] = Field(description="All that were asked for or clicked, found or not.")
    points: Points | None = Field(description="Of the structure that the last step clicked on.")
    revision: int = Field(description="Rises by one with each change to the labels.")
    can_undo: bool
    can_redo: bool
    progress: Progress | None = Field(description="Of the last segmentation.")


class ListedScan(BaseModel):
    """A stored or deleted scan, as a row of a list."""

    id: str
    name: str
    series: Series | None
    shape: list[int] | None
    corrected: bool
    last_used: float = Field(description="In seconds since 1970.")
    deleted: bool = Field(description="Whether it is in the trash, from which it can be restored.")


class Output(BaseModel):
    """A kind of file that can be downloaded."""

    kind: str = Field(description="For `outputs`.")
    title: str


class Mask(BaseModel):
    """Voxels in cubes of 32 a side. Cubes that hold none are left out."""

    blocks: list[tuple[int, int, int]] = Field(description="The indices of each cube's first voxel, divided by 32.")
    bits: str = Field(
        description="4096 bytes for each cube, as one zlib stream in base64. The first index runs fastest, from the "
        "lowest bit of each byte."
    )


class MaskChange(BaseModel):
    """The reply with `reply=masks`. It has every structure whole, and its size follows what has changed."""

    scan: Scan
    since: int = Field(description="The revision whose structures this turns into the present ones. 0 has none.")
    masks: dict[int, Mask] = Field(description="By id, the voxels that a structure has gained or lost.")


class Change(BaseModel):
    """The default reply, for one label map in which the topmost structure counts.
    One line of JSON, and then runs of voxels, with the first index running fastest. XOR each run's labels with its
    value. The runs are little-endian: their number as uint32, and then a byte for each. A byte above 0 is the run's
    length, and its value is that of the run before last. For the runs whose byte is 0, all the lengths follow as
    uint16, and then all the values in `dtype`."""

    scan: Scan
    since: int = Field(description="The revision whose labels this turns into the present ones. At 0, all are 0.")
    dtype: str = Field(description="Of the labels: uint8, or uint16 for the CT+MR model and for ids above 255.")
