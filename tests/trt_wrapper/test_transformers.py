"""Hugging Face's models, one of them with its trained weights from the hub."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from trt_wrapper import trt_compile
from trt_wrapper.modules.measure import relative_error

from .conftest import record

transformers = pytest.importorskip("transformers")
TRAINED = "microsoft/resnet-50"


def test_a_trained_resnet_gives_the_same_classes_in_fp16(rig):
    try:
        model = transformers.ResNetForImageClassification.from_pretrained(TRAINED).eval().to(rig.device)
    except OSError as error:
        pytest.skip(f"cannot get {TRAINED} from the hub: {error}")
    fast = rig.wrap(model, precision="fp16", refit=False)
    for _ in range(3):
        images = functional.interpolate(rig.randn(2, 3, 6, 6), size=(64, 64), mode="bicubic")
        got, want = fast(pixel_values=images), model(pixel_values=images)
        assert type(got) is type(want)
        assert relative_error([got.logits], [want.logits]) < 0.02
        assert (want.logits.topk(2).indices == got.logits.argmax(1, keepdim=True)).any(1).all()


def test_generate_still_sees_the_signature_of_forward(rig):
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval().to(rig.device)
    tokens = torch.tensor([[0, 0, 9, 4], [7, 3, 5, 8]], device=rig.device)  # padded, so positions matter
    settings = {"attention_mask": (tokens > 0).long(), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    want = model.generate(tokens, **settings)
    assert trt_compile(model, "unused", rig.options(fallback=True)).generate(tokens, **settings).equal(want)


BERT = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
"""
AGAIN = """
from trt_wrapper import TRTWrapper, status
with torch.inference_mode():
    fast = TRTWrapper(model.to({device!r}), **{options!r})
    fast(torch.tensor([[5, 9, 2, 7]], device={device!r}))
assert status(fast)[0].from_cache
"""


def test_a_model_has_the_same_key_in_another_process_and_is_observed_only_once(rig, monkeypatch):
    exec(BERT, scope := {})
    fast, tokens = rig.wrap(scope["model"]), torch.ones(1, 4, dtype=torch.long, device=rig.device)
    fast(tokens)
    fast(tokens)
    monkeypatch.setattr("trt_wrapper.modules.monitor.observe", lambda *_: pytest.fail("it saw a change"))
    for step in range(8):
        fast(tokens + step)
    assert record(fast).backend == rig.backend
    code = BERT + AGAIN.format(device=rig.device, options=rig.options(cache_dir=str(rig.cache)))
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
