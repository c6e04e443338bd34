"""flux_blocks_: both kinds of block over lent weights, against diffusers' in FP32."""

import copy
import functools
import logging

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxPosEmbed

from inlay import Status
from inlay import _native as native
from inlay.flux import position_table
from tests import tensors
from tests.client import CPU, GPU_MEMORY, SIMULATED, Backend
from tests.oracles.flux_model import SMALL, random_model
from tests.support import assert_no_warning_and_few_spills, cases, every_capability, refused
from tests.tensors import error, same_bits

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# Each stream's layers, as the modules that diffusers keeps apart, and its norms and modulation.
TEXT = {"qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"], "projection": ["attn.to_add_out"]}
TEXT |= {"mlp_in": ["ff_context.net.0.proj"], "mlp_out": ["ff_context.net.2"]}
IMAGE = {"qkv": ["attn.to_q", "attn.to_k", "attn.to_v"], "projection": ["attn.to_out.0"]}
IMAGE |= {"mlp_in": ["ff.net.0.proj"], "mlp_out": ["ff.net.2"]}
SINGLE = {"linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"], "linear2": ["proj_out"]}
STREAMS = {
    "double": [(TEXT, "norm_added", "norm1_context.linear"), (IMAGE, "norm", "norm1.linear")],
    "single": [(SINGLE, "norm", "norm.linear")],
}


@functools.cache
def model(device, heads):
    return random_model(device, **SMALL | {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": heads})


class Lent:
    """One call. In FP8, the block that gives the expected result has the rounded weights."""

    def __init__(self, backend, kind, lengths, form="half", batch=1, apart=False, heads=2, **fields):
        whole, hidden = model(backend.device, heads), 128 * heads
        self.block = copy.deepcopy(
            (whole.transformer_blocks if kind == "double" else whole.single_transformer_blocks)[0]
        )
        self.dtype, self.form, self.apart, self.kind, self.kept = DTYPES[backend.precision], form, apart, kind, []
        fields |= {"heads": heads, "mlp_size": 4 * hidden, "max_tokens": sum(lengths)}
        fields["precision"] = native.PRECISIONS[backend.precision]
        self.engine = tensors.Engine("flux_blocks", native.flux_blocks_config, backend, **fields)
        generator = torch.Generator().manual_seed(sum(lengths))
        dtype = torch.float32 if backend.engine_device == "cpu" else torch.bfloat16
        self.x = [torch.randn(batch, n, hidden, generator=generator).to(backend.device, dtype) for n in lengths]
        self.vec = torch.randn(batch, hidden, generator=generator).to(backend.device)
        ids = torch.randint(64, (sum(lengths), 3), generator=generator).to(backend.device)
        self.rotary = FluxPosEmbed(10000, [16, 56, 56])(ids)
        inputs = self.x if kind == "double" else [torch.cat(self.x, 1)]
        self.out = [self.engine.memory.empty(x.shape, dtype) for x in inputs]
        streams = [self.stream(*parts) for parts in zip(STREAMS[kind], inputs, self.out, strict=True)]
        if kind == "double":
            streams = [{"text": native.flux_stream(**streams[0]), "image": native.flux_stream(**streams[1])}]
        positions = self.keep(position_table(*self.rotary))
        self.args = native.make(getattr(native, f"flux_{kind}_args"), batch=batch, positions=positions, **streams[0])

    def keep(self, tensor):
        self.kept.append(self.engine.memory.copy(tensor))
        return self.kept[-1].data_ptr()

    def stream(self, names, x, out):
        layers, norm, modulation = names
        fields = {name: self.linear([*map(self.block.get_submodule, modules)]) for name, modules in layers.items()}
        for name, part in [("query_norm", "q"), ("key_norm", "k")]:
            fields[name] = self.keep(getattr(self.block.attn, f"{norm}_{part}").weight.to(self.dtype))
        terms = self.block.get_submodule(modulation)(torch.nn.functional.silu(self.vec))
        return fields | {"length": x.shape[1], "x": self.keep(x), "out": out.data_ptr(), "modulation": self.keep(terms)}

    def linear(self, modules):
        weight, sizes, scale = torch.cat([one.weight for one in modules]), [len(one.bias) for one in modules], None
        if self.form == "half":
            weight = weight.to(self.dtype)
        else:
            scale = (weight.abs().amax(1, True) if self.form == "fp8_per_row" else weight.abs().max()[None]) / 448
            weight = (weight / scale).to(torch.float8_e4m3fn)
            for module, rows in zip(modules, (weight.float() * scale).split(sizes), strict=True):
                module.weight.copy_(rows)
        parts = map(self.keep, weight.split(sizes) if self.apart else [weight])
        return native.flux_linear(
            **dict(zip(["weight", "key_weight", "value_weight", "mlp_weight"], parts, strict=False)),
            scale=None if scale is None else self.keep(scale),
            bias=self.keep(torch.cat([one.bias for one in modules]).to(self.dtype)),
            format=native.WEIGHT_FORMATS[self.form],
        )

    def run(self):
        self.engine.call(f"flux_blocks_{self.kind}", self.args)
        return torch.cat(self.out, 1)

    def worst_error(self):
        """Of either stream's update, since x alone would hide a wrong one."""
        text, image = (x.float() for x in self.x)
        results = self.run().float().split([text.shape[1], image.shape[1]], 1)
        triples = zip(results, self.block(image, text, self.vec, self.rotary), (text, image), strict=True)
        return float(torch.tensor([error(ours - x, expected - x) for ours, expected, x in triples]).max())


def tolerance(backend, form):
    return 1e-5 if backend.engine_device == "cpu" else 0.02 if form == "half" else 0.06


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize(
    ("form", "lengths", "batch", "apart"),
    [("half", (77, 210), 1, True), ("fp8", (1, 5), 2, False), ("fp8_per_row", (261, 131), 1, True)],
)
def test_a_block_matches_diffusers(backend, kind, form, lengths, batch, apart):
    call = Lent(backend, kind, lengths, form, batch, apart)
    with call.engine:
        assert call.worst_error() <= tolerance(backend, form)


@pytest.mark.parametrize("backend", cases([Backend(GPU_MEMORY, "bf16", portable) for portable in (False, True)]))
@pytest.mark.parametrize("fields", [{"attention_8bit": 1}, {"widen_fp8": 1}], ids=str)
def test_a_double_block_with_8_bit_attention_or_widened_fp8(backend, fields):
    call = Lent(backend, "double", (37, 150), "fp8", **fields)
    with call.engine:
        assert call.worst_error() <= tolerance(backend, "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "tile"), [("half", "128x224"), ("fp8", "128x224"), ("fp8_per_row", "192x192")])
def test_the_lengths_for_which_hopper_takes_its_largest_tiles(form, tile):
    heads, lengths = (5, [(37, 70), (261, 300)]) if SIMULATED else (24, [(512, 4096), (333, 4150)])
    backend = Backend(GPU_MEMORY, "bf16")
    call = Lent(backend, "double", lengths[tile == "192x192"], form, heads=heads)
    with call.engine:
        assert call.worst_error() <= tolerance(backend, form)


def test_in_place_gives_the_same_bits(device):
    call = Lent(device, "double", (20, 50))
    with call.engine:
        expected = call.run()
        for stream, x, out in zip((call.args.text, call.args.image), call.x, call.out, strict=True):
            stream.x = out.copy_(x).data_ptr()
        call.engine.workspace.fill_(0xFF)
        assert same_bits(call.run(), expected)


def test_wrong_arguments_are_refused_by_name():
    call = Lent(CPU, "double", (3, 5), "fp8")
    text, image = call.args.text, call.args.image
    with call.engine:
        for struct, field, value, words in [
            (image, "length", 6, ["args.image.length", "max_tokens"]),
            (image.mlp_out, "format", 0, ["args.image.mlp_out.format is 0", "args.text.qkv.format is 1"]),
            (text.projection, "key_weight", text.x, ["args.text.projection.key_weight", "makes no k"]),
            (text.qkv, "key_weight", text.x, ["args.text.qkv.value_weight is NULL"]),
            (text, "out", image.x, ["args.text.out", "overlaps args.image.x"]),
        ]:
            kept = getattr(struct, field)
            setattr(struct, field, value)
            with refused(Status.INVALID_ARGUMENT, *words):
                call.run()
            setattr(struct, field, kept)
        assert all(out.isnan().all() for out in call.out)


@pytest.mark.full
@every_capability
def test_every_kernel_compiles(tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    tensors.precompile("flux_blocks", native.flux_blocks_config, tmp_path, capability)
    names = assert_no_warning_and_few_spills(caplog.messages, most_bytes=512 if capability == 100 else 256)
    assert len(names) >= 24 and ("flux_add_12288_128x224" in names) == (capability == 90)
