"""The Triton kernels through Triton's own launch path, with a driver that names a card and runs nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from capsbench.kernels.passes import example_inputs, implementation

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_kernels_compile_once_for_all_batches_and_fit_real_cards(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    builds = json.loads(done.stdout)
    in_bf16 = [build for build in builds if build["bf16"]]
    assert (len(in_bf16), len(builds)) == (20, 20 + 20 + 6)
    assert all(build["tensor_cores"] for build in in_bf16)
    assert max(build["shared"] for build in builds) <= 99 * 1024  # the least of any Ampere card
    if capability == 90:  # three programs then fit a multiprocessor
        assert max(build["registers"] for build in in_bf16 if "agree" in build["name"]) <= 168


def compile_all(capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from capsbench.kernels import fusions_triton as fusions
    from capsbench.kernels.given_triton import derivatives

    target, run, builds = GPUTarget("cuda", capability, 32), JITFunction.run, {}
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_instead(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        Path("kernel.cubin").write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"], text=True)
        builds[binary.hash] = {
            "name": f"{kernel.fn.__module__}.{kernel.__name__}",
            "bf16": options.get("BF16"),
            "tensor_cores": "mma" in binary.asm["ptx"],
            "shared": binary.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        }

    JITFunction.run = compile_instead
    for batch in (128, 1, 12, 272):
        for kind in ("agree", "agree_with_mass", "moments"):
            module = implementation(kind, "triton")
            for sizes, bf16 in (((batch, 1152, 8, 10, 16), True), ((batch, 37, 8, 3, 16), False)):
                inputs = example_inputs(kind, sizes, torch.device("cpu"))
                out, normaliser = module.forward(inputs, not bf16, bf16)
                module.backward(inputs, normaliser, out, bf16, False)
                if kind == "agree":
                    u, weight, q = inputs
                    c = derivatives(u, weight, None, q, True, bf16)[0]
                    for by_c in (False, True):
                        derivatives(u, weight, c, q, by_c, bf16)
        s, features = torch.empty(batch, 1152, 8).bfloat16(), torch.empty(batch, 256, 20, 20).bfloat16()
        fusions.squash_backward([s], None, fusions.squash_forward([s]))
        for inputs in ([features, torch.empty(256)], [torch.empty(256, 256, 9, 9)]):
            out = fusions.fold_forward(inputs, 0, torch.bfloat16)
            fusions.fold_backward(inputs, out, out, 0, torch.bfloat16)
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
