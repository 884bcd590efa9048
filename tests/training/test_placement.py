"""The CUDA path with no GPU. In a process of its own, CUDA tensors are fake: they have a device and strides, and no
values. Mixing them with the host's, or reading one, fails. Autograd, Adam and graph capture are out of its reach.
"""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from capsbench.data.dataset import Dataset, Split
from capsbench.kernels import fusions
from capsbench.probes.evidence import gather_evidence

from helpers import ROUTERS, SINKHORN, training

CUDA = torch.device("cuda", 0)
CASES = [
    *({"router": name, "precision": "bf16"} for name in ROUTERS),
    {"router": "em", "path": "plain", "loss": "spread", "jitter": True, "standardise": "image"},
    {"padding": "same", "standardise": "dataset", "decoder": "unmasked", "flip": True, "crop": 20},
    {"backbone": "resnet"},
    {"model": "cnn", "loss": "cross-entropy"},
    {"model": "cnn-matched"},
    {"router": SINKHORN},
    {"router": "em", "capsule_layers": 3},
    {"preset": "matrix-small", "hidden_types": 2},
]


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fakes, self.may_read, self.convolved = FakeTensorMode(allow_non_fake_inputs=True), True, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_card = [x for x in tensors if isinstance(x, FakeTensor)]
        target = torch.device(kwargs.get("device") or ("cuda" if on_card else "cpu")).type
        if func.namespace == "prim" or (not on_card and target == "cpu"):
            return func(*args, **kwargs)
        is_copy = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        is_mixed = any(x.dim() for x in tensors if not isinstance(x, FakeTensor))
        is_read = target == "cpu" or func == torch.ops.aten._local_scalar_dense.default
        assert is_copy or not is_mixed, f"{func} mixes devices"
        assert self.may_read or not (is_read or is_mixed), f"{func} waits for the host"
        if is_read:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype) if is_copy else 1
        if func == torch.ops.aten.convolution.default:
            self.convolved.append(args[0])
        if func == torch.ops.aten._to_copy.default and not on_card:
            args = (self.fakes.from_tensor(args[0].detach()),)
        with self.fakes:
            return func(*args, **kwargs)


def visit_every_case():
    def nothing(*_, **__):
        return None

    mode = FakeCuda()
    for name in ("_lazy_init", "synchronize", "manual_seed", "set_rng_state", "get_rng_state"):
        setattr(torch.cuda, name, nothing)
    torch.cuda.is_available = torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch._subclasses.fake_tensor.init_gpu_context = nothing
    fusions.runs_triton = torch.Tensor.backward = nothing
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)

    images = Split(torch.randint(256, (40, 24, 24, 1), dtype=torch.uint8), torch.arange(40) % 4)
    plain, overlapping = (Dataset(tuple("abcd"), images, images, objects=objects) for objects in (1, 2))
    with mode, torch.no_grad():
        for dataset, choices in [*((plain, choices) for choices in CASES), (overlapping, {})]:
            run = training(dataset, CUDA, **choices)
            mode.may_read, mode.convolved = False, []
            assert run.step.objective()[0].is_cuda
            if run.settings.path == "tuned":
                assert all(x.stride(1) == 1 for x in mode.convolved), f"{choices} leaves channels-last"
            mode.may_read = True
            run.evaluator.score(run.splits.test, reconstruct=True)
            run.evaluator.reconstruct(run.splits.test.sample(2))
            gather_evidence(run.evaluator, run.splits.test.sample(4))

        mode.may_read, x = False, torch.zeros(3, device=CUDA)
        for fault, message in ((partial(x.add, torch.zeros(3)), "mixes"), (x.sum().item, "waits"), (x.cpu, "waits")):
            with pytest.raises(AssertionError, match=message):
                fault()


@pytest.mark.slow
def test_the_step_and_the_evaluations_keep_to_the_device_and_the_step_never_waits_for_the_host():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    visit_every_case()
