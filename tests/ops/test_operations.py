"""Each operation, on each device, against its reference. A new shape is a line of the table."""

import pytest

from inlay._native import POOLINGS
from tests.ops import operations as op

TABLE = [
    (op.embed, {"rows": 70, "width": 32, "vocabulary": 112}),
    (op.embed, {"rows": 3, "width": 520, "vocabulary": 1001}),
    (op.embed_with_layer_norm, {"lengths": [1, 70]}),
    (op.embed_with_layer_norm, {"lengths": [33], "shape": "head64", "norm_bias": True, "norm_eps": 0.1}),
    (op.rms_norm, {"rows": 70, "width": 24, "epsilon": 0.5}),
    (op.rms_norm, {"rows": 3, "width": 520}),
    (op.linear, {"rows": 1, "inputs": 24, "outputs": 13}),
    (op.linear, {"rows": 130, "inputs": 256, "outputs": 304}),
    (op.linear_with_bias, {"rows": 70, "inputs": 37, "outputs": 128}),
    (op.linear_with_swiglu, {"rows": 3, "width": 24, "inner": 40}),
    (op.linear_with_swiglu, {"rows": 130, "width": 256, "inner": 512}),
    (op.linear_with_folded_norm_and_glu, {"lengths": [5, 30]}),
    (op.linear_with_folded_norm_and_glu, {"lengths": [300], "shape": "head64", "norm_bias": True, "mlp_bias": True}),
    (op.linear_with_folded_norm_and_glu, {"lengths": [70], "hidden_activation": "silu", "intermediate_size": 50}),
    (op.linear_with_modulation_gelu_and_gate, {"batch": 2, "length": 70}),
    (op.linear_with_modulation_gelu_and_gate, {"batch": 2, "length": 70, "form": "fp8"}),
    (op.linear_with_modulation_gelu_and_gate, {"batch": 1, "length": 7, "form": "fp8_per_row"}),
    (op.attention_with_head_norm_and_rope, {"batch": 2, "length": 193}),
    (op.attention_with_rope, {"lengths": [1, 5, 30]}),
    (op.attention_with_rope, {"lengths": [129, 300], "shape": "head64", "attention_bias": True}),
    (op.attention_with_rope, {"lengths": [3, 66, 200], "window": 128}),
    (op.attention_with_rope, {"lengths": [70], "shape": "head64", "window": 7}),
    (op.conv, {"length": 70, "width": 4}),
    (op.conv, {"length": 36, "width": 2}),
    (op.conv, {"length": 5, "width": 8}),
    (op.delta_rule, {"length": 70, "heads": (2, 4), "sizes": (64, 32)}),
    (op.delta_rule, {"length": 33, "heads": (1, 2), "sizes": (128, 128)}),
    (op.gdn_layer, {"heads": (2, 8)}),
    (op.gdn_layer, {"heads": (4, 12)}),
    (op.gdn_layer, {"heads": (1, 7), "sizes": (32, 32), "width": 2, "sigmoid_gate": True, "norm_epsilon": 1e-3}),
    (op.gdn_layer, {"heads": (3, 3), "sizes": (96, 192), "width": 8, "beta_scale": 2.0, "limit_alpha": True}),
    (op.gdn_layer, {"heads": (1, 2), "sizes": (256, 128), "keys_innermost": True, "max_window": 16}),
    (op.gdn_layer, {"heads": (1, 2), "sizes": (128, 256), "max_window": 16}),
    (op.gdn_layer, {"heads": (2, 8), "sizes": (128, 256), "max_window": 16}),
    (op.ssd_scan, {"length": 70, "heads": 6, "head_size": 32, "state_size": 48, "groups": 2}),
    (op.ssd_scan, {"length": 133, "heads": 2, "head_size": 64, "state_size": 128, "conv_and_norm": True}),
    (op.m3_scan, {"lengths": [70, 0, 2], "heads": 2, "head_size": 64, "state_size": 128}),
    (op.m3_scan, {"lengths": [33], "heads": 6, "head_size": 24, "state_size": 22, "groups": 3, "output_norm": True}),
    *(
        (op.pool, {"lengths": [1, 31, 32, 33, 200, 1000], "mode": mode, "normalize": normalize})
        for mode in POOLINGS
        for normalize in (0, 1)
    ),
    (op.sample, {"vocabulary": 50277, "draws": 2}),
    (op.sample, {"vocabulary": 112, "temperature": 1.0}),
    (op.sample, {"vocabulary": 1001, "temperature": 0.7, "top_k": 20, "top_p": 0.8}),
]


def name(operation, shape):
    return "-".join([operation.__name__, *(f"{key}={value}".replace(" ", "") for key, value in shape.items())])


@pytest.mark.parametrize(("operation", "shape"), TABLE, ids=[name(*line) for line in TABLE])
def test_against_the_reference(device, tmp_path, operation, shape):
    results = list(operation(device, tmp_path, **shape))
    # NaN fails the comparison.
    beyond = {what: f"{error:.1e} > {tolerance}" for what, error, tolerance in results if not error <= tolerance}
    assert results and not beyond, beyond
