"""Whatever is done to a module between calls, in this process or the next, the wrapper gives the module's answer."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trt_wrapper import TRTWrapper, status
from trt_wrapper.modules.measure import relative_error

SETTINGS = {"gain": 1.0}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation, self.shift = nn.Linear(4, 4), nn.Tanh(), np.zeros(4, "f")

    def forward(self, x):
        return self.activation(self.linear(x)) * SETTINGS["gain"] + x.new_tensor(self.shift.tolist())


def wander(seed, backend, device, cache):
    """Returns how many calls an engine served. Edits choose among few values, so that states recur in the cache."""
    rng, hooks, served = random.Random(seed), [], 0
    torch.manual_seed(0)
    module = Net().eval().to(device)
    SETTINGS["gain"] = 1.0
    precision, tolerance = ("fp32", 1e-4) if device == "cpu" else ("tf32", 2e-2)  # TensorRT-RTX has no true FP32
    fast = TRTWrapper(module, backend=backend, cache_dir=cache, precision=precision, batch=(1, 2, 4))
    edits = [
        lambda: module.linear.weight.data[1, 2].neg_(),
        lambda: setattr(module.linear, "bias", nn.Parameter(module.linear.bias.clone())),
        lambda: module.shift.__setitem__(3, 0.5 - module.shift[3]),
        lambda: SETTINGS.update(gain=2.01 - SETTINGS["gain"]),
        lambda: hooks.append(module.linear.register_forward_hook(lambda _, args, result: 2 * result)),
        *[lambda: hooks and hooks.pop().remove()] * 3,
        lambda: setattr(module, "note", rng.random()),
        lambda: module.activation.train(rng.random() < 0.2),
    ]
    for _ in range(60):
        if rng.random() < 0.4:
            rng.choice(edits)()
        x = torch.randn(rng.choice([1, 2, 2, 3, 5]), 4, device=device) * rng.choice([0, 1, 1, 1, 10])
        with rng.choice([torch.no_grad, torch.inference_mode])():
            assert relative_error([fast(x)], [module(x)]) < tolerance
        served += status(fast)[0].backend == backend
    return served


def test_random_edits_hooks_and_inputs_always_get_the_module_s_answer(rig):
    assert wander(0, rig.backend, rig.device, rig.cache) > 10
    arguments = 1, rig.backend, rig.device, str(rig.cache)
    code = f"from {__name__} import wander; assert wander{arguments!r} > 10"
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": paths})
