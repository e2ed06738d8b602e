import pytest
import torch

from trt_wrapper.kernels import transfer


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_a_copy_is_whole_whatever_its_size_and_layout(monkeypatch, dtype):
    monkeypatch.setattr(transfer, "STAGE_BYTES", 4096)
    monkeypatch.setattr(transfer, "SMALL_BYTES", 64)
    values = torch.arange(24 * 32 * 8).to(dtype).view(24, 32, 8)
    for tensor in (values, values[1:], values[0, 0], values[:0], values[:, ::2], values.permute(2, 1, 0)):
        with torch.device("cuda"):  # A program's default device must not reach the pinned buffer.
            copy = transfer.copy_to_device(tensor, torch.device("cuda", 0))
        assert copy.is_cuda and copy.dtype == dtype and torch.equal(copy.cpu(), tensor)
