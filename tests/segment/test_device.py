"""Choosing a device. PyTorch's answers about the GPU are injected."""

import pytest
import torch
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.segment.device import attempt, choose_device, missing_gpu_code

from tests.networks import save_scan
from tests.verbs import small_model

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def pretend_gpu(monkeypatch, capability, targets=CUDA_13):
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": "Tesla V100"}
    for name, answer in (answers | {"get_device_capability": capability, "get_arch_list": targets}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("capability", "targets", "runs"),
    [
        ((7, 0), CUDA_13, False),
        ((6, 1), CUDA_13, False),
        ((8, 9), CUDA_13, True),
        ((10, 3), CUDA_13, True),
        ((11, 0), CUDA_13, False),
        ((13, 0), CUDA_13, True),
        ((12, 0), ["sm_70", "sm_90", "sm_90a"], False),
        ((12, 0), ["sm_70", "compute_90"], True),
    ],
)
def test_code_runs_on_later_gpus_of_its_generation_and_ptx_on_all_later_ones(monkeypatch, capability, targets, runs):
    pretend_gpu(monkeypatch, capability, targets)
    assert (missing_gpu_code(0) is None) == runs
    assert choose_device("auto").type == ("cuda" if runs else "cpu")


def test_auto_says_once_that_a_gpu_has_no_code_and_uses_the_cpu(monkeypatch, tmp_path, caplog):
    pretend_gpu(monkeypatch, (7, 0))
    model, scan = small_model(tmp_path, device="auto"), save_scan(tmp_path / "ct.nii", (16, 16, 16))
    for _ in range(2):
        assert model.infer_everything(scan, rank=0).exists()
    assert "on cpu" in model.backend
    assert caplog.text.count("no code for the Tesla V100 (sm_70)") == 1
    with pytest.raises(Vista3dError, match=r"no code for the Tesla V100.*--device cpu"):
        small_model(tmp_path, device="cuda").infer_everything(scan)


def test_a_cuda_error_advises_no_flag_that_only_one_command_has():
    def fail(_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    with pytest.raises(Vista3dError, match="trt=false") as raised:
        attempt(fail, torch.device("cpu"))
    assert "--trt" not in str(raised.value)
