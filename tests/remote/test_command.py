"""`--server` between real processes, with every byte that the client sends on record."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread
from vista3d_trt.scripts.remote.wire import Decoder
from vista3d_trt.scripts.volumes.read import read_volume

from tests.networks import save_scan
from tests.study import files, record
from tests.verbs import ENVIRONMENT
from tests.volumes.scans import PATIENT, dicom_slices, save_dicom

ENTRY = "import sys; from vista3d_trt.scripts.cli import run; status = run(sys.argv[1:]);"
WITHOUT_TORCH = ENTRY + "sys.exit('imported torch' if {'torch', 'monai'} & set(sys.modules) else status)"
WITHOUT_SLOW_IMPORTS = ENTRY + "sys.exit(' '.join({'scipy', 'pydicom'} & set(sys.modules)) or status)"
TOKEN = "open-sesame"
OUTPUTS = "masks,statistics,preview,slicer,itksnap,meshes,dicom_seg,rtstruct"
TIMES = ("ContentDate", "ContentTime", "InstanceCreationDate", "InstanceCreationTime", "SeriesDate", "SeriesTime")


@contextmanager
def server_process():
    words = ["serve", "--port", "0", "--data-dir", "data", "--config", "small.json"]
    environment = ENVIRONMENT | {"VISTA3D_TOKEN": TOKEN}
    command = [sys.executable, "-c", ENTRY, *words]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(found[1]) for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
        finally:
            process.kill()


@contextmanager
def relay(port):
    """Yields its own URL, and a list with what was sent over each connection."""
    sent = []

    def copy(source, target, kept):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                kept += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                sent.append(bytearray())
                for ends in ((client, server, sent[-1]), (server, client, bytearray())):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent


def message_in(request):
    body, decoder = bytes(request).partition(b"\r\n\r\n")[2], Decoder()
    while size := int(body.partition(b"\r\n")[0], 16):
        body = body.partition(b"\r\n")[2]
        decoder.feed(body[:size])
        body = body[size + 2 :]
    return decoder.finish()


def without_times(path):
    found = dcmread(path)
    for keyword in (*TIMES, "StructureSetDate", "StructureSetTime"):
        found.pop(keyword, None)
    found.pop("ContributingEquipmentSequence", None)
    return found


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dicom_series_gives_the_same_files_as_a_local_run_and_no_identifier_is_sent(study):
    tags = {"SeriesDescription": "Sancho venous", "AccessionNumber": "ACC7731", "StudyInstanceUID": "1.2.826.0.1.99"}
    slices = dicom_slices(**tags)
    series = save_dicom(Path("Quixote_Alonso"), slices, prefix="Dulcinea")
    commands = [
        f"segment {series} --classes liver,spleen,kidney,hepatic_tumor --outputs {OUTPUTS} -o OUT",
        f"click {series} --inside 14,12,9 --structure Rocinante --base OUT/{series}/{series}_seg.nii.gz -o OUT",
    ]
    for command in commands:
        study.run(command.replace("OUT", "local"))
    with server_process() as port, relay(port) as (url, sent):
        stored = files("data")
        for command in commands:
            words = [sys.executable, "-c", WITHOUT_TORCH, *command.replace("OUT", "remote").split()]
            environment = ENVIRONMENT | {"VISTA3D_SERVER": url, "VISTA3D_TOKEN": TOKEN}
            subprocess.run(words, env=environment, check=True, capture_output=True)
        assert files("data") == stored
        plain = [sys.executable, "-c", WITHOUT_SLOW_IMPORTS, "segment", save_scan(Path("plain.nii.gz"))]
        subprocess.run(plain, env=environment | {"VISTA3D_SERVER": f"127.0.0.1:{port}"}, check=True)

    local, remote = files("local"), files("remote")
    assert local.keys() == remote.keys() and len(local) > 15
    for name in local:
        if name.endswith(".dcm"):
            assert without_times(Path("local", name)) == without_times(Path("remote", name))
        elif name.endswith(("_seg.json", "_click.json")):
            ours, theirs = record(Path("local", name)), record(Path("remote", name))
            for key in ("input", "settings", "names", "layers", "edited", "backend", "warnings", "findings"):
                assert ours[key] == theirs[key], key
            assert ours["weights"]["sha256"] == theirs["weights"]["sha256"]
            assert (theirs["server"]["url"], theirs["server"]["versions"]["torch"]) == (url, ours["versions"]["torch"])
        else:
            assert local[name] == remote[name], name

    messages = [message_in(request) for request in sent if request.startswith(b"POST")]
    assert [len(message.arrays) for message in messages] == [1, 2]
    assert all(np.array_equal(message.arrays[0], read_volume(series).voxels) for message in messages)
    assert all(message.fields.keys() == {"fingerprint", "scan", "task", "affine"} for message in messages)
    everything = b"".join(sent) + json.dumps([message.fields for message in messages]).encode()
    uids = [uid for image in slices for uid in (image.SOPInstanceUID, image.SeriesInstanceUID)]
    for secret in (*PATIENT.values(), *tags.values(), *uids, "Quixote", "Dulcinea", "Rocinante", study.folder.name):
        assert secret.encode() not in everything
