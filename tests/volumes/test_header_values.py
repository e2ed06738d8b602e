"""Headers share decoded values only where pydicom would give the same."""

import io

from pydicom import Dataset, dcmread, dcmwrite
from vista3d_trt.scripts.volumes.dicom.header_values import HeaderValues


def header(decoded, little_endian=True, **tags):
    dataset = Dataset()
    dataset.update(tags)
    stream = io.BytesIO()
    dcmwrite(stream, dataset, implicit_vr=False, little_endian=little_endian)
    return HeaderValues(dcmread(io.BytesIO(stream.getvalue()), force=True), decoded)


def test_equal_bytes_are_decoded_once_but_anew_for_another_character_set_or_byte_order():
    decoded = {}
    latin = [header(decoded, SpecificCharacterSet="ISO_IR 100", PatientName="éé", Rows=1) for _ in range(2)]
    other = header(decoded, little_endian=False, SpecificCharacterSet="ISO_IR 100", Rows=256)
    cyrillic = header(decoded, SpecificCharacterSet="ISO_IR 144", PatientName="щщ")
    assert latin[0].get("PatientName") is latin[1].get("PatientName")
    assert (latin[0].get("PatientName"), cyrillic.get("PatientName")) == ("éé", "щщ")
    assert (latin[0].get("Rows"), other.get("Rows"), cyrillic.get("Rows", 0)) == (1, 256, 0)
