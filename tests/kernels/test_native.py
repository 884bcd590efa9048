"""The kernels in C, in each build that this processor can run."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import capsbench
from capsbench.kernels import backends, matmul, native
from capsbench.kernels.conv import primary_conv
from capsbench.kernels.guard import relative_errors
from capsbench.kernels.passes import example_inputs
from capsbench.kernels.winograd_native import Axis
from capsbench.routing.tuned import FusedVotes
from capsbench.routing.votes import Votes

from helpers import CPU, ROOT, float64_pass, training

pytestmark = pytest.mark.skipif(not (shutil.which("cc") or native.libraries()), reason="needs a C compiler")
builds = pytest.mark.parametrize("build", native.libraries())
kinds = pytest.mark.parametrize("kind", ["agree", "moments"])
# batch, children, in_dim, parents, out_dim
sizes = st.tuples(
    st.integers(1, 150),
    st.integers(1, 40),
    st.sampled_from([4, 8, 16]),
    st.integers(1, 33),
    st.sampled_from([8, 16, 32]),
)
threads = st.integers(1, 4)


@contextmanager
def on(build, thread_count=1):
    """With the work divided, however little there is."""
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, backends.cpu_backend([build]):
        patch.setattr(native, "PRODUCTS_A_THREAD", 1)
        patch.setattr(matmul, "BLAS_IS_SLOW", True)
        torch.set_num_threads(thread_count)
        try:
            yield backends.library()
        finally:
            torch.set_num_threads(before)


def results(library, inputs, grad, zero_logit=False, detach=False):
    out, normaliser = library.forward(inputs, zero_logit, False)
    return [out, *library.backward(inputs, normaliser, grad, False, detach)]


def with_gradients(function, *operands):
    leaves = [x.detach().requires_grad_() for x in operands]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out.square().sum(), leaves)]


def assert_close(ours, exact, tolerance=2e-5):
    for got, expected in zip(ours, exact, strict=True):
        assert got.shape == expected.shape
        assert (got - expected).abs().max() <= tolerance * (1 + expected.abs().max())


def test_the_install_built_them():
    assert "native-baseline" in native.libraries() and backends.FASTEST.startswith("native")


@builds
@kinds
@given(sizes, st.booleans(), st.booleans(), threads)
@example((1, 1, 4, 1, 8), False, False, 4)
@example((2049, 72, 8, 8, 8), True, False, 3)  # many windows: threads divide the images
@example((5, 7, 12, 300, 20), False, False, 2)  # one child's votes overflow a tile
def test_a_pass_matches_float64_and_repeats(build, kind, sizes, zero_logit, detach, thread_count):
    inputs = example_inputs(kind, sizes, CPU)
    grad = inputs[2].flip(0, 2).cos()
    with on(build, thread_count) as library:
        first, second = (results(library, inputs, grad, zero_logit, detach) for _ in range(2))
    assert_close(first, float64_pass(kind, inputs, grad, zero_logit, detach), 1e-4)
    assert all(map(torch.equal, first, second))


@builds
@kinds
def test_sharp_couplings_stay_right_and_nan_is_not_hidden(build, kind):
    inputs = example_inputs(kind, (9, 5, 8, 4, 16), CPU)
    inputs[2] *= 300 if kind == "agree" else 3
    with on(build) as library:
        assert_close(results(library, inputs, inputs[2]), float64_pass(kind, inputs, inputs[2]), 2e-3)
        inputs[0][3, 0, 0] = torch.nan
        spoilt = library.forward(inputs, False, False)[0].isnan().flatten(1).all(1)
    assert spoilt.tolist() == [image == 3 for image in range(9)]


@builds
@given(st.integers(1, 3), *[st.integers(1, 300)] * 3, st.sampled_from(["rows", "columns", "gaps"]), threads)
@example(1, 800, 5, 70, "rows", 2)
def test_products_match_float64_for_any_strides(build, count, rows, depth, columns, layout, thread_count):
    def matrix(height, width):
        x = torch.randn(count, height, width)
        return {"rows": x, "columns": x.mT.contiguous().mT, "gaps": x.repeat(1, 2, 2)[:, ::2, ::2]}[layout]

    a, b = matrix(rows, depth), matrix(depth, columns)
    with on(build, thread_count):
        assert_close(with_gradients(matmul.bmm, a, b), with_gradients(torch.bmm, a.double(), b.double()))


@builds
@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 70), st.integers(9, 34), st.integers(9, 34), threads)
@example(2, 128, 192, 20, 20, 2)  # large enough to be streamed
def test_the_convolution_matches_float64(build, batch, channels, outputs, height, width, thread_count):
    torch.manual_seed(0)
    x, weight = torch.randn(batch, channels, height, width), torch.randn(outputs, channels, 9, 9) / (9 * channels**0.5)
    exact = with_gradients(lambda *leaves: F.conv2d(*leaves, stride=2), x.double(), weight.double())
    with on(build, thread_count), backends.cpu_backend([build]) as (_, used):
        ours = with_gradients(primary_conv, x, weight)
        assert torch.equal(with_gradients(lambda x: primary_conv(x, weight), x)[1], ours[1])  # as an attack takes it
    assert_close(ours, exact, 5e-4 if 8 in (Axis.over(height).outputs, Axis.over(width).outputs) else 1e-4)
    assert used == {build}


@builds
@given(st.integers(1, 18), st.integers(1, 4), st.integers(1, 70), st.integers(17, 42), st.integers(17, 42), threads)
def test_the_stem_in_passing_matches_float64_and_repeats(build, batch, colours, channels, height, width, count):
    # Sums are odd multiples of 1/16, so no rounding can move one across the ReLU's corner.
    torch.manual_seed(0)
    images, stem = (
        torch.randint(2, (batch, colours, height, width)) / 8,
        torch.randint(-1, 2, (channels, colours, 9, 9)),
    )
    operands = (
        torch.randn(5, channels, 9, 9) / (9 * channels**0.5),
        torch.randint(-4, 4, (channels,)) / 8 + 1 / 16,
        stem,
    )

    def fused(threads):
        with on(build, threads), pytest.MonkeyPatch.context() as patch:
            patch.delattr(F, "conv2d")
            return with_gradients(lambda w, *below: primary_conv(images, w, 0, *below), *(x.float() for x in operands))

    def directly(weight, bias, stem):
        return F.conv2d(F.conv2d(images.double(), stem, bias).relu(), weight, stride=2)

    assert_close(ours := fused(count), with_gradients(directly, *(x.double() for x in operands)), 5e-4)
    assert all(map(torch.equal, ours, fused(count)))


@pytest.mark.parametrize(("side", "error"), [(20, 2e-5), (24, 2e-4), (32, 2e-5)])
def test_large_tiles_round_no_worse_than_the_docs_say(side, error):
    x, weight = torch.randn(2, 256, side, side).relu(), torch.randn(32, 256, 9, 9)
    exact = with_gradients(lambda *leaves: F.conv2d(*leaves, stride=2), x.double(), weight.double())
    assert max(relative_errors(with_gradients(primary_conv, x, weight), exact)) < error


@pytest.mark.parametrize("shape", [(2, 3, 20, 20), (2, 5, 8, 20)])
def test_the_convolution_refuses_features_that_do_not_fit(shape):
    with pytest.raises(RuntimeError, match="shapes that fit"):
        primary_conv(torch.zeros(shape), torch.zeros(4, 5, 9, 9))


@pytest.mark.parametrize("name", ["dynamic", "attention", "em", "inverted"])
def test_routers_with_shared_weights_and_a_zero_logit_give_what_stored_votes_give(name, backends_used, fused):
    router = capsbench.make_router(name, 10, 3, types=2, shared_weights=True, zero_logit=True, weight_std=0.4)
    u = capsbench.squash(torch.randn(3, 10, 8)).requires_grad_()
    outs = router(u), router.route_with(Votes, u)
    assert_close(*([*out, *torch.autograd.grad(out.pose[..., 0].sum(), [u, router.weight])] for out in outs), 1e-4)
    assert backends_used == {backends.FASTEST}


@pytest.mark.filterwarnings("ignore")  # tracing warns of every size that it reads
def test_a_network_without_passes_still_takes_second_derivatives_torch_func_and_tracing():
    network, images = training(router="none").network.eval(), torch.rand(2, 1, 24, 24)

    def score(x):
        return network.decoder(network(x).pose, torch.zeros(len(x), 1)).square().sum()

    def derivatives():
        x = images.clone().requires_grad_()
        (slope,) = torch.autograd.grad(score(x), x, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), network.primary.weight)[0]
        return slope, second, torch.func.grad(score)(images)

    with backends.cpu_backend([]):
        expected = derivatives()
    with on(backends.FASTEST):
        torch.testing.assert_close(derivatives(), expected, rtol=1e-3, atol=1e-7)
        assert "capsbench::" not in str(torch.jit.trace(network.primary, network.stem(images)).graph)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.double(), "float32"),
        (lambda x: x.to("meta"), "on the CPU"),
        (lambda x: x[1:].contiguous(), "must be float32"),
        (lambda x: x[..., None], "float32"),
        (lambda x: x.mT.contiguous().mT, "contiguous"),
        (lambda x: x[:1].expand(x.shape), "contiguous"),
    ],
)
@pytest.mark.parametrize("position", range(6))
def test_no_pointer_is_passed_for_a_tensor_of_the_wrong_kind(position, spoil, message, monkeypatch):
    library = backends.library()
    tensors = example_inputs("moments", (3, 5, 8, 2, 16), CPU)
    tensors += library.forward(tensors, False, False)[::-1]
    monkeypatch.setattr(library, "_c", None)
    tensors[position] = spoil(tensors[position])
    with pytest.raises(ValueError, match=message):
        library.backward(tensors[:4], *tensors[4:], False, False)


def test_float64_goes_to_pytorch(backends_used, fused):
    capsbench.make_router("dynamic", 4, 3).double()(torch.rand(2, 4, 8, dtype=torch.float64))
    assert backends_used == {"torch"}


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs GCC on Linux")
@pytest.mark.slow
def test_the_address_sanitiser_finds_no_fault_but_one_that_is_planted():
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-march=native", "-fsanitize=address"]
    subprocess.run(["gcc", *flags, *native.SOURCES.glob("*.c"), "-o", "sanitised.so"], check=True)
    names = ("libasan.so", "libstdc++.so")
    preload = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    environment = {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run([sys.executable, __file__], env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout == "clean\n" and "heap-buffer-overflow" in done.stderr, done.stderr


@pytest.mark.skipif(not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))), reason="needs ARM tools")
@pytest.mark.slow
def test_the_passes_are_right_on_an_emulated_arm():
    sources = [Path(__file__).with_name("one_pass.c"), *set(native.SOURCES.glob("*.c")) - {native.SOURCES / "passes.c"}]
    subprocess.run(
        ["aarch64-linux-gnu-gcc", "-O2", "-static", f"-I{native.SOURCES}", *sources, "-o", "arm"], check=True
    )
    for kind in ("agree", "moments"):
        inputs = example_inputs(kind, sizes := (21, 19, 8, 5, 16), CPU)
        given_bytes = b"".join(x.numpy().tobytes() for x in (*inputs, inputs[2]))
        out = subprocess.check_output(["qemu-aarch64", "arm", *map(str, (*sizes, len(inputs) - 3))], input=given_bytes)
        exact = float64_pass(kind, inputs, inputs[2])
        parts = torch.frombuffer(bytearray(out), dtype=torch.float32).split([x.numel() for x in exact])
        assert_close(parts, [x.flatten() for x in exact])


def use_the_sanitised_build():
    library = native.libraries()[backends.FASTEST] = native.Library(Path("sanitised.so").resolve())
    for thread_count in (1, 3):
        with on(backends.FASTEST, thread_count):
            for shape in ((1, 1, 4, 1, 8), (67, 37, 8, 11, 16), (200, 3, 16, 33, 32)):
                for inputs in (example_inputs(kind, shape, CPU) for kind in ("agree", "moments")):
                    results(library, inputs, inputs[2], zero_logit=True)
            for channels, height, width in ((1, 9, 9), (67, 20, 25)):
                x, weight = torch.randn(3, channels, height, width), torch.randn(19, channels, 9, 9)
                with_gradients(primary_conv, x, weight)
                images, stem = torch.rand(9, 3, height + 8, width + 8), torch.randn(channels, 3, 9, 9)
                primary_conv(images, weight.requires_grad_(), 0, torch.randn(channels), stem).sum().backward()
            matmul.bmm(torch.randn(2, 13, 130), torch.randn(2, 130, 71))
    print("clean", flush=True)
    job = native._job(inputs)
    library._route(job, sums=torch.empty(16), normaliser=torch.empty_like(inputs[3]))


if __name__ == "__main__":
    use_the_sanitised_build()


@pytest.mark.parametrize("name", ["em", "vb", "dynamic", "attention"])
@pytest.mark.parametrize(("zero_logit", "weight_std"), [(False, 0.3), (True, 0.03)])  # it would take all of a long vote
def test_the_tuned_gradients_hold_for_children_up_to_ten_long(name, zero_logit, weight_std):
    router = capsbench.make_router(name, 19, 7, 8, 16, zero_logit=zero_logit, weight_std=weight_std).eval()
    u = 10 * F.normalize(torch.randn(3, 19, 8), dim=-1)
    tuned = with_gradients(lambda u: router(u).pose, u)
    router.double().votes_type = Votes
    exact = with_gradients(lambda u: router(u).pose, u.double())
    assert min(x.norm() for x in exact) > 0.01 and max(relative_errors(tuned, exact)) < 1e-3


@pytest.mark.parametrize("build", native.libraries())
@given(st.sampled_from([1, 5, 70]), st.integers(1, 40), st.integers(1, 12), st.sampled_from([4, 8]), threads)
def test_sums_and_products_under_given_couplings_match_float64(build, batch, children, parents, dim, thread_count):
    u, weight, q = example_inputs("agree", (batch, children, dim, parents, 2 * dim), CPU)
    for method, given_to_it in (("weighted", torch.randn(batch, children, parents)), ("dot", q)):
        found = []
        for kind, dtype in ((FusedVotes, torch.float32), (Votes, torch.float64)):
            with on(build, thread_count):
                inputs = (x.to(dtype) for x in (u, weight, given_to_it))
                found.append(with_gradients(lambda u, w, x, k=kind, m=method: getattr(k(u, w), m)(x), *inputs))
        assert_close(*found, 1e-5)
