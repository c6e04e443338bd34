"""The seven exports of the Flux DLL. The faults that they share with ssb_engine_ are in test_flux_accuracy.py."""

import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import inlay
from inlay import Status
from inlay._native import lib
from inlay.flux import Linear
from tests.flux.blocks import tolerance, update_error, weights_for
from tests.oracles.flux import random_inputs, reference, reference_block
from tests.support import LIBRARY, ROOT, refused, run
from tests.tensors import Memory, behind_a_slow_kernel, error, same_bits, stream_of

F16, BF16 = torch.float16, torch.bfloat16
MODULATION = ["mod_w", "mod_w_scale", "mod_b"]
LINEAR1, LINEAR2 = ["l1w", "l1w_scale", "l1b"], ["l2w", "l2w_scale", "l2b"]
RESULTS = ["d_q", "d_k", "d_v", "d_mlp", "d_gate"]
PARAMETERS = {
    "prepare": ["d_x", "d_vec", "d_pe", *MODULATION, *LINEAR1, "qns", "kns", "mask", *RESULTS],
    "finish": ["d_x", "d_attn", "d_mlp", "d_gate", "d_out", *LINEAR2, "mask"],
    "forward": ["d_x", "d_vec", "d_out", "d_pe", *MODULATION, *LINEAR1, *LINEAR2, "qns", "kns", "mask"],
}


class Host:
    """Holds every argument by its name in the header. Each starts 16 bytes into its allocation."""

    def __init__(self, batch, length, mask):
        half, fp8 = weights_for("cuda", F16), weights_for("cuda", F16, "fp8")
        chosen = {name: getattr(fp8, name) for bit, name in enumerate(list(vars(fp8))[:3]) if mask >> bit & 1}
        self.weights, self.memory = replace(half, **chosen), Memory("cuda")
        x, vec, positions = random_inputs(half, batch, length)
        self.inputs = [self.empty(t.shape, dtype).copy_(t) for t, dtype in ((x, BF16), (vec, F16), (positions, F16))]
        self.args = dict(zip(["d_x", "d_vec", "d_pe"], self.inputs, strict=True))
        for names, linear in zip([MODULATION, LINEAR1, LINEAR2], vars(self.weights).values(), strict=False):
            self.args |= dict(zip(names, [linear.weight, linear.scale, linear.bias], strict=True))
        shapes = [*[(batch, 24, length, 128)] * 3, (batch, length, 12288), vec.shape, x.shape]
        self.args |= {name: self.empty(shape) for name, shape in zip([*RESULTS, "d_attn"], shapes, strict=True)}
        self.args |= {"qns": half.query_norm, "kns": half.key_norm, "mask": mask}
        self.args["d_out"] = self.empty(x.shape, BF16 if mask & 4 else F16)
        self.workspace = self.empty([lib.ssb_workspace_size(batch, length)], torch.uint8)
        self.engine = lib.ssb_create(batch, length, self.workspace.data_ptr(), len(self.workspace))

    def empty(self, shape, dtype=F16):
        skipped = 16 // dtype.itemsize
        return self.memory.empty([torch.Size(shape).numel() + skipped], dtype)[skipped:].view(shape)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.memory.check()
        lib.ssb_destroy(self.engine)

    def call(self, function, **changes):
        values = [{**self.args, **changes}[name] for name in PARAMETERS[function]]
        values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
        getattr(lib, f"ssb_{function}")(self.engine, *values, stream_of("cuda"))
        return self.args["d_out"]

    def attend(self):
        heads = functional.scaled_dot_product_attention(*(self.args[name] for name in RESULTS[:3]))
        return self.args["d_attn"].copy_(heads.transpose(1, 2).flatten(2))


def test_the_workspace_size_needs_no_gpu_and_is_within_the_dlls():
    for batch, length in [(1, 1), (1, 7), (1, 4608), (2, 4583), (1, 16896), (4096, 1), (65536, 64), (1, 2**22)]:
        assert 0 < lib.ssb_workspace_size(batch, length) <= 24576 * batch + 64512 * batch * length + 768 + (32 << 20)


@pytest.mark.parametrize("sizes", [(0, 1), (1, 0), (-1, 8), (8, -1), (2**31 - 1, 2**31 - 1), (65536, 65536)])
def test_bad_sizes_are_refused_in_silence(sizes, capfd):
    for call in (lambda: lib.ssb_workspace_size(*sizes), lambda: lib.ssb_create(*sizes, 256, 2**62)):
        with refused(Status.INVALID_ARGUMENT, "it must be from 1 to"):
            call()
    assert capfd.readouterr() == ("", "")


def test_bad_workspaces_are_refused_and_the_error_outlasts_a_size_query():
    size = lib.ssb_workspace_size(1, 7)
    for workspace, words in [((None, size), ["NULL"]), ((264, size), ["align"]), ((256, size - 1), [size, size - 1])]:
        with refused(Status.INVALID_ARGUMENT, "workspace_buf", *words):
            lib.ssb_create(1, 7, *workspace)
    text = lib.ssb_last_error()
    assert lib.ssb_workspace_size(1, 7) == size and lib.ssb_last_error() == text == lib.inlay_last_error()
    assert lib.ssb_destroy(None) == 0 and lib.ssb_last_error() is None


@pytest.mark.skipif(bool(inlay.gpus()), reason="there is a GPU")
def test_without_a_gpu_create_says_what_to_install():
    with refused(Status.UNAVAILABLE, "install NVIDIA's driver"):
        lib.ssb_create(1, 7, 256, 2**40)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [*range(8), -8, 15])
def test_every_buffer_under_every_mask(mask):
    with Host(2, 199, mask) as host:
        args, (x, vec, positions), most = host.args, host.inputs, tolerance(host.weights)
        block, expected = reference_block(host.weights), reference(host.weights, *host.inputs)
        assert update_error(host.call("forward"), expected, x) <= most

        host.call("prepare")
        normed, gate = block.norm(x.float(), vec.float())
        q, k, v = (
            part(normed).unflatten(-1, (24, 128)) for part in (block.attn.to_q, block.attn.to_k, block.attn.to_v)
        )
        turns = torch.view_as_complex(positions.float())[:, None]
        q, k = (
            torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (64, 2))) * turns).flatten(-2)
            for heads in (block.attn.norm_q(q), block.attn.norm_k(k))
        )
        wanted = [q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block.proj_mlp(normed), gate]
        for name, value in zip(RESULTS, wanted, strict=True):
            assert error(args[name], value) <= (0.04 if mask & 2 else 0.001), name

        attended, mlp = host.attend().clone(), args["d_mlp"].clone()
        host.workspace.fill_(0xFF)
        if mask & 4:
            out = host.call("finish", d_x=None, d_gate=None, l2b=None).clone()
            finished = x + args["d_gate"][:, None] * (out.float() + args["l2b"])
        else:
            finished = out = host.call("finish", d_x=x.half()).clone()
        assert update_error(finished, expected, x) <= most
        # Hosts must not rely on it, but a second finish gives the same, and the result may replace either input.
        for name in ("d_attn", "d_x"):
            buffers = {"d_attn": attended.clone(), "d_x": x.half()}
            host.call("finish", **buffers, d_out=buffers[name])
            assert same_bits(buffers[name], out) and same_bits(args["d_mlp"], mlp)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [0, 7])
@pytest.mark.parametrize("length", [1, 5, 7, 4583])
def test_forward_takes_any_length_and_outliers_saturate_only_in_f16(length, mask):
    with Host(1, length, mask) as host:
        x = host.inputs[0]
        x[0, 0, 11] = 90_000
        expected, out = reference(host.weights, *host.inputs), host.call("forward").clone()
        assert update_error(out, expected if mask else expected.clamp(-65504, 65504), x) <= tolerance(host.weights)
        assert all(same_bits(host.call("forward"), out) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [0, 7])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_from_the_host_spoils_only_its_token(mask, poison):
    with Host(2, 9, mask) as host:
        host.call("prepare"), host.attend()
        clean = host.call("finish", d_x=host.inputs[0].half()).clone()
        host.args["d_attn"][1, 4, 100] = poison
        out = host.call("finish", d_x=host.inputs[0].half())
        assert out[1, 4].isnan().all()
        out[1, 4] = clean[1, 4]
        assert same_bits(out, clean)


@pytest.mark.gpu
def test_prepare_saturates():
    with Host(1, 9, 0) as host:
        linear = Linear(host.weights.linear1.weight * 100_000, host.weights.linear1.bias)
        host.call("prepare", l1w=linear.weight)
        assert all(host.args[name].abs().max() == 65504 for name in ("d_v", "d_mlp"))


@pytest.mark.gpu
def test_all_three_calls_only_enqueue_and_can_be_captured():
    def work():
        host.call("forward", d_out=whole), host.call("prepare"), host.call("finish")

    with Host(1, 300, 7) as host:
        whole, graph = torch.zeros_like(host.args["d_out"]), torch.cuda.CUDAGraph()
        host.args["d_attn"].normal_()
        with torch.cuda.graph(graph):
            work()
        host.inputs[0].neg_()
        graph.replay()
        replayed = whole.clone(), host.args["d_out"].clone()
        whole.zero_(), host.args["d_out"].zero_()
        with behind_a_slow_kernel():
            work()
        assert same_bits(whole, replayed[0]) and same_bits(host.args["d_out"], replayed[1]) and whole.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [0, 7])
def test_null_misaligned_and_host_buffers_are_refused(mask, capfd):
    with Host(1, 7, mask) as host:
        for function, names in PARAMETERS.items():
            unread = {"d_x", "d_gate", "l2b"} if function == "finish" and mask else set()
            for name in (name for name in names if isinstance(host.args[name], torch.Tensor) and name not in unread):
                for value, words in [
                    (None, "is NULL"),
                    (host.args[name].data_ptr() + 2, "align"),
                    (4096, "not memory"),
                ]:
                    with refused(Status.INVALID_ARGUMENT, name, words):
                        host.call(function, **{name: value})
        assert all(host.args[name].isnan().all() for name in [*RESULTS, "d_out"])
    with refused(Status.INVALID_HANDLE, "destroyed"):
        host.call("forward")
    assert capfd.readouterr() == ("", "")


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("mask", [0, 7])
def test_element_counts_beyond_32_bits(mask):
    """Every item is the same, so the last must come out as the first."""
    with Host(1128, 125, mask) as host:
        x, vec, positions = host.inputs
        x[1:], vec[1:] = x[0].clone(), vec[0].clone()
        out = host.call("forward")
        assert same_bits(out[-1], out[0])
        assert update_error(out[-1:], reference(host.weights, x[:1], vec[:1], positions), x[:1]) <= tolerance(
            host.weights
        )
        host.call("prepare"), host.attend(), host.call("finish", d_x=x.half())
        assert same_bits(out[-1], out[0]) and out[-1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"])
@pytest.mark.early
def test_the_ctypes_example_under_each_of_pytorchs_allocators(allocator):
    script = ROOT / "examples_python/flux_dll_host.py"
    output = run(sys.executable, script, LIBRARY, PYTORCH_ALLOC_CONF=allocator, INLAY_LIBRARY_PATH=None)
    assert float(output.split()[-1]) < 0.03
