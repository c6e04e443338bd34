"""How each operation is reached: by the shortest public program that has it, with the rest of that switched off.

Each function takes a backend, a folder and a shape, and yields (what, its error, the family's tolerance).
"""

from dataclasses import replace

import numpy as np
import torch

from inlay import _native as native
from inlay import gdn
from inlay.flux import Linear
from inlay.mamba3 import Batch, Shape
from tests.client import Host, random_ids, relative_error
from tests.flux import blocks
from tests.mamba3 import labs
from tests.mamba3.test_m3_engine import kept_probabilities, sampler
from tests.mbert import checkpoints
from tests.ops.recurrent import Bench, decode_all, tolerance_of
from tests.oracles import flux, mamba3, recurrent
from tests.tensors import error

# A half of a layer that is on gets this factor, so that its update outweighs the residual.
LOUD = 8


def modernbert(backend, folder, lengths, attention=0, mlp=0, **config):
    """One layer, whose halves are multiplied by these factors."""
    checkpoints.save_small(folder, **{"num_hidden_layers": 1, **config})
    checkpoints.replace_tensor(folder, "layers.0.attn.Wo.weight", lambda matrix: attention * matrix)
    checkpoints.replace_tensor(folder, "layers.0.mlp.Wo.weight", lambda matrix: mlp * matrix)
    sequences, oracle = random_ids(lengths, checkpoints.VOCABULARY), checkpoints.Oracle(folder)
    with Host(folder, backend, max_tokens=sum(lengths), load_tokenizer=0) as host:
        results = host.forward(sequences)
    for index, ids in enumerate(sequences):
        yield f"sequence {index}", relative_error(results.sequence(index), oracle(ids)), backend.tolerance


def mamba3_without_mixer(backend, folder, rows, width, **fields):
    """As one sequence, and as a token of each of that many."""
    shape = Shape(width, head_size=8, state_size=8, **fields)
    weights = mamba3.random_weights(shape)
    weights["backbone.layers.0.mixer.out_proj.weight"] *= 0
    if shape.mlp_size:
        weights["backbone.layers.0.mlp.fc2.weight"] *= LOUD
    with labs.Lab(backend, folder) as lab:
        (model, exact), inputs = lab.model(shape, weights), lab.inputs(shape, 1, rows)
        expected = labs.model_reference(shape, exact, inputs)[0]
        yield "prefill", error(model.prefill(model.new_states(1), inputs), expected), lab.tolerance
        yield "step", error(model.step(model.new_states(rows), inputs[0]), expected[0]), lab.tolerance


def flux_block(backend, batch, length, attention, mlp, form):
    """The two parts of the last product's input are multiplied by these factors."""
    weights = blocks.small_weights(backend)
    matrix, hidden = weights.linear2.weight.clone(), len(weights.linear2.bias)
    matrix[:, :hidden] *= attention
    matrix[:, hidden:] *= mlp
    weights = replace(weights, linear2=Linear(matrix, weights.linear2.bias))
    if form != "half":
        weights = weights.quantised(form == "fp8_per_row")
    x, vec, positions = flux.random_inputs(weights, batch, length)
    with blocks.Block(backend, weights, max_tokens=batch * length) as block:
        measured = blocks.update_error(block(x, vec, positions), flux.reference(weights, x, vec, positions), x)
    yield "update", measured, blocks.tolerance(weights)


def prefill_then_decode(bench, layer, inputs, reference):
    """The last three tokens are decoded."""
    pool = bench.pool(layer, len(inputs[0]))
    out, final = reference(layer, pool, *inputs)
    prefilled = layer.prefill(pool, *(part[:, :-3] for part in inputs))
    decoded, tolerance = decode_all(layer, pool, [part[:, -3:] for part in inputs]), tolerance_of(bench.dtype)
    yield "prefill", error(prefilled, out[:, :-3]), tolerance
    yield "decode", error(decoded, out[:, -3:]), tolerance
    yield "states", error(pool.states, final.states), tolerance
    if pool.conv_states is not None:
        yield "the convolution's states", error(pool.conv_states, final.conv_states), 0


def embed(backend, folder, rows, width, vocabulary):
    return mamba3_without_mixer(backend, folder, rows, width, vocabulary_size=vocabulary)


def embed_with_layer_norm(backend, folder, lengths, **config):
    return modernbert(backend, folder, lengths, **config)


def rms_norm(backend, folder, rows, width, epsilon=1e-5):
    return mamba3_without_mixer(backend, folder, rows, width, norm_epsilon=epsilon)


def linear(backend, folder, rows, inputs, outputs):
    return mamba3_without_mixer(backend, folder, rows, inputs, logits_size=outputs)


def linear_with_bias(backend, folder, rows, inputs, outputs):
    return mamba3_without_mixer(backend, folder, rows, outputs, input_size=inputs)


def linear_with_swiglu(backend, folder, rows, width, inner):
    """After an RMS norm, and with the product that adds to the residual."""
    return mamba3_without_mixer(backend, folder, rows, width, mlp_size=inner)


def linear_with_folded_norm_and_glu(backend, folder, lengths, **config):
    return modernbert(backend, folder, lengths, mlp=LOUD, **config)


def linear_with_modulation_gelu_and_gate(backend, _, batch, length, form="half"):
    return flux_block(backend, batch, length, 0, 1, form)


def attention_with_head_norm_and_rope(backend, _, batch, length):
    """Both are fused into the product before it."""
    return flux_block(backend, batch, length, LOUD, 0, "half")


def attention_with_rope(backend, folder, lengths, window=None, **config):
    if window:
        config |= {"layer_types": ["sliding_attention"], "local_attention": window}
    return modernbert(backend, folder, lengths, attention=LOUD, **config)


def conv(backend, _, length, width):
    """Mamba-2's, whose scan passes x on when its time step is 0 and D is 1."""
    with Bench(backend) as bench:
        scan = {"dt_limit": (0, 0), "d": torch.ones(6, device=bench.device), "norm_weight": None}
        layer = recurrent.ssd_layer(bench.device, 6, bench.dtype, width, head_size=32, state_size=48, **scan)
        x, dt, b, c, _ = recurrent.ssd_inputs(layer, bench.dtype, 2, length)
        yield from prefill_then_decode(bench, layer, [x, dt, b, c / 64], recurrent.ssd_reference)


def delta_rule(backend, _, length, heads, sizes):
    """`heads` and `sizes` are those of keys and of values."""
    with Bench(backend) as bench:
        draw, (keys, values) = recurrent.normal(bench.device, 0), zip(heads, sizes, strict=True)
        q, k, v = (draw(2, length, *shape).to(bench.dtype) for shape in (keys, keys, values))
        g, beta = -draw(2, length, heads[1]).abs() / 20, draw(2, length, heads[1]).sigmoid()
        states = bench.memory.copy(draw(2, heads[1], *sizes))
        units = [torch.nn.functional.normalize(part.double(), dim=-1) for part in (q, k)]
        expected, final = recurrent.delta_rule(states, *units, v, g.double().exp(), beta)
        out = gdn.delta_rule(states, q, k, v, g, beta, out=bench.empty(*v.shape), normalize=True)
        yield "out", error(out, expected), tolerance_of(bench.dtype)
        yield "states", error(states, final), tolerance_of(bench.dtype)


def gdn_layer(backend, _, **options):
    """The delta rule with its convolution, gates and norm."""
    with Bench(backend) as bench:
        layer = recurrent.gdn_layer(bench.device, bench.dtype, **options)
        yield from prefill_then_decode(bench, layer, recurrent.gdn_inputs(layer, 2, 40), recurrent.gdn_reference)


def ssd_scan(backend, _, length, conv_and_norm=False, **options):
    with Bench(backend) as bench:
        layer = recurrent.ssd_layer(bench.device, whole=bench.dtype if conv_and_norm else None, **options)
        inputs = recurrent.ssd_inputs(layer, bench.dtype, 2, length)
        yield from prefill_then_decode(bench, layer, inputs, recurrent.ssd_reference)


def m3_scan(backend, folder, lengths, heads, head_size, state_size, **fields):
    shape = Shape(40, 1, heads * head_size, head_size, state_size, **fields)
    with labs.Lab(backend, folder) as lab:
        (mixer, weights), start = lab.mixer(shape), lab.states(shape, len(lengths))
        for call, counts in [("prefill", lengths), ("burn_in", lengths), ("step", [1] * len(lengths))]:
            inputs, states = lab.inputs(shape, sum(counts)).to(lab.dtype), lab.memory.copy(start)
            expected, final = labs.packed_reference(shape, weights, inputs, counts, start, labs.mixer_reference)
            out = getattr(mixer, call)(states, inputs, Batch(None if call == "step" else lab.offsets(counts)))
            for what, measured in {"out": error(out, expected), **labs.state_errors(shape, states, final)}.items():
                yield f"{call}'s {what}", measured, lab.tolerance


def pool(backend, folder, lengths, mode, normalize):
    """Against sentence-transformers' pooling of the library's own tokens."""
    from sentence_transformers.sentence_transformer.modules import Pooling

    checkpoints.save_small(folder, num_hidden_layers=1)
    sequences = random_ids(lengths, checkpoints.VOCABULARY)
    with Host(folder, backend, max_tokens=sum(lengths), load_tokenizer=0) as host:
        whole = host.forward(sequences)
        alone = host.forward(sequences, pooling=native.POOLINGS[mode], normalize=normalize, token_embeddings=0)
    assert np.isnan(alone.tokens).all()
    for index, ids in enumerate(sequences):
        features = {"token_embeddings": torch.from_numpy(whole.sequence(index))[None]}
        features["attention_mask"] = torch.ones(1, len(ids), dtype=torch.long)
        expected = Pooling(whole.tokens.shape[1], mode)(features)["sentence_embedding"][0].numpy()
        expected /= np.linalg.norm(expected) if normalize else 1
        yield f"sequence {index}", relative_error(alone.pooled[index], expected), 1e-5


def sample(backend, folder, vocabulary, temperature=0, top_k=0, top_p=1, draws=2000):
    """Against transformers' filters. A token's count may be off by 4.5 deviations, and one."""
    with labs.Lab(backend, folder) as lab:
        logits, seeds = 2 * lab.normal(1, vocabulary), torch.arange(draws).to(lab.device)
        options = {"seeds": seeds, "temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {}
        counts = sampler(lab, vocabulary).sample(logits.repeat(draws, 1), **options).bincount(minlength=vocabulary)
    means = draws * kept_probabilities(logits, *((temperature, top_k, top_p) if temperature else (1.0, 1, 1)))[0]
    yield "draws that the filters exclude", int(counts[means == 0].sum()), 0
    yield "counts", float((((counts - means).abs() - 1) / means.sqrt())[means > 0].max()), 4.5
