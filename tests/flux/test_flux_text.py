"""CLIP's text model, T5's encoder and their tokenizers, against transformers."""

import copy
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoTokenizer, T5EncoderModel

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests import tensors
from tests.client import BAD_INDEX, CPU, GPU_MEMORY, SIMULATED, Backend, relative_error
from tests.flux import encoder_files, tiny_pipeline
from tests.flux.encoders import Encoder
from tests.mbert.checkpoints import edit_json, published_or_skip
from tests.oracles.flux_text import encode, random_encoder
from tests.support import assert_no_warning_and_few_spills, cases, every_capability, refused, sanitize

HOPPER, PORTABLE = (Backend(GPU_MEMORY, "bf16", portable) for portable in (False, True))
DEVICES = [HOPPER] if SIMULATED else [CPU, HOPPER]
# Neither width is a whole number of tiles.
SMALL = {
    "clip": {
        "vocab_size": 600,
        "hidden_size": 128,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    "t5": {"vocab_size": 600, "d_model": 96, "d_ff": 160, "num_layers": 2, "num_heads": 2},
}
LONGEST = {"clip": 77, "t5": 150}
TEXTS = ["", " ", "The tide's  coming\tin.\n", " Größe, 東京 🙂 cafe\u0301 ＡＢ 2024", "the tide " * 600, "x" * 3000]
TEXTS += ["a <|endoftext|> b</s> c <pad><|STARTOFTEXT|> <extra_id_1>"]


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 600, count)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each kind's model and its folder."""
    found = {kind: (random_encoder(kind, **config), tmp_path_factory.mktemp(kind)) for kind, config in SMALL.items()}
    for model, folder in found.values():
        model.save_pretrained(folder, max_shard_size="400KB")
    return found


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return tiny_pipeline.save_encoders(tmp_path_factory.mktemp("pipeline"))


def assert_matches(ours, model, ids):
    """On CUDA it may be a quarter further from FP32 than transformers is in bf16."""
    results, reference = ours(ids), encode(model, ids)
    peer = None if ours.backend.engine_device == "cpu" else encode(copy.deepcopy(model).bfloat16(), ids)
    for name, wanted in reference.items():
        most = 1.25 * relative_error(peer[name], wanted) if peer else CPU.tolerance
        assert relative_error(results[name], wanted) < most, name
    assert results["status"] == 0


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("backend", cases([*DEVICES, PORTABLE]))
def test_it_matches_transformers_at_any_length_and_reports_a_bad_id(saved, kind, backend):
    model, folder = saved[kind]
    with Encoder(folder, kind, backend, load_tokenizer=0) as ours:
        ours.start(max_tokens=LONGEST[kind])
        for bad in (-1, 600):
            results = ours([3, bad, 5])
            assert results["status"] == BAD_INDEX and np.isnan(results["hidden_states"]).all()
        for length in (1, 19, LONGEST[kind]):
            assert_matches(ours, model, random_ids(length))
        with refused(Status.INVALID_ARGUMENT, "args.tokens", "max_tokens"):
            ours(random_ids(LONGEST[kind] + 1))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (
            "clip",
            {
                "hidden_size": 20,
                "num_attention_heads": 4,
                "intermediate_size": 37,
                "hidden_act": "gelu",
                "eos_token_id": 7,
            },
        ),
        ("t5", {"d_model": 33, "d_kv": 7, "d_ff": 37, "feed_forward_proj": "relu", "layer_norm_epsilon": 0.1}),
        (
            "t5",
            {
                "relative_attention_num_buckets": 10,
                "relative_attention_max_distance": 21,
                "feed_forward_proj": "gated-silu",
            },
        ),
    ],
)
def test_other_sizes_and_settings_on_the_cpu(tmp_path, kind, config):
    model, ids = random_encoder(kind, **SMALL[kind] | config), random_ids(40)
    ids[[11, 30]] = 7
    model.save_pretrained(tmp_path)
    with Encoder(tmp_path, kind, load_tokenizer=0) as ours:
        assert_matches(ours.start(), model, ids)


FILES = {
    "fp8": encoder_files.save_fp8,
    "scaled": lambda state, path: encoder_files.save_fp8(
        state, path, "scale_weight", "text_encoders.t5xxl.transformer."
    ),
    "rows": lambda state, path: encoder_files.save_fp8(state, path, "weight_scale"),
    "gguf": encoder_files.save_gguf,
}


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("backend", cases(DEVICES))
def test_t5s_single_files(saved, tmp_path, form, backend):
    model, path = copy.deepcopy(saved["t5"][0]), tmp_path / "t5xxl"
    model.load_state_dict(FILES[form](dict(model.named_parameters()), path), strict=False)
    with Encoder(path, "t5", Backend(backend.device, "default"), load_tokenizer=0) as ours:
        is_fp8 = backend.engine_device == "cuda" and form != "gguf"
        assert (ours.info.precision == native.PRECISIONS["fp8"]) == is_fp8
        assert_matches(ours.start(max_tokens=LONGEST["t5"]), model, random_ids(70))


@pytest.mark.gpu
def test_16_bit_weights_are_rounded_to_fp8_by_rows(saved):
    model = copy.deepcopy(saved["t5"][0])
    for name, values in model.named_parameters():
        if values.ndim == 2 and ".block." in name and "relative" not in name:
            scales = values.abs().amax(1, keepdim=True) / 448
            values.copy_((values / scales).to(torch.float8_e4m3fn).float() * scales)
    with Encoder(saved["t5"][1], "t5", Backend(GPU_MEMORY, "fp8"), load_tokenizer=0) as ours:
        assert_matches(ours.start(max_tokens=LONGEST["t5"]), model, random_ids(70))


def test_clips_single_file_takes_a_tokenizer_from_elsewhere(saved, pipeline, tmp_path):
    model, path = saved["clip"][0], tmp_path / "clip_l.safetensors"
    state = {
        f"text_model.{name.removeprefix('text_model.')}": values.numpy() for name, values in model.state_dict().items()
    }
    save_file(state | {"text_projection.weight": np.ones((8, 128), np.float16)}, path)
    with refused(Status.INVALID_ARGUMENT, "config.tokenizer_path", "single file"):
        Encoder(path, "clip")
    with refused(Status.BAD_FILE, "does not hold T5"):
        Encoder(path, "t5")
    with Encoder(path, "clip", tokenizer_path=str(pipeline)) as ours:
        assert_matches(ours.start(), model, ours.tokenize("The tide")[0])


def assert_same_ids(ours, theirs):
    rng = random.Random(0)
    parts = [
        " ",
        "  ",
        "\n",
        "\u00a0",
        "'s",
        "the",
        "Tide",
        "in",
        "ö",
        "東",
        "42",
        "?!",
        "e\u0301",
        "</s>",
        "<|endoftext|>",
    ]
    for text in TEXTS + ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(200)]:
        ids, count = ours.tokenize(text)
        wanted = theirs(text, padding="max_length", max_length=len(ids), truncation=True)
        assert ids.tolist() == wanted.input_ids and count == sum(wanted.attention_mask), text


@pytest.mark.parametrize(("kind", "name"), [("clip", "tokenizer"), ("t5", "tokenizer_2")])
def test_tokenizers_give_transformers_ids_as_published_as_saved_anew_and_from_windows(pipeline, tmp_path, kind, name):
    theirs = AutoTokenizer.from_pretrained(pipeline / name)
    theirs.save_pretrained(tmp_path / "anew")
    for path in shutil.copytree(pipeline / name, tmp_path / "windows").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for folder in (None, tmp_path / "anew", tmp_path / "windows"):
        with Encoder(
            pipeline / name.replace("tokenizer", "text_encoder"), kind, tokenizer_path=folder and str(folder)
        ) as ours:
            assert ours.info.usual_length == theirs.model_max_length
            assert_same_ids(ours, theirs)


@pytest.mark.full
def test_the_real_flan_t5():
    folder = published_or_skip("google/flan-t5-small")
    with Encoder(folder, "t5") as ours:
        assert_same_ids(ours, AutoTokenizer.from_pretrained(folder))
        ids = ours.tokenize("A lighthouse on a cliff at dusk, as the tide comes in.")[0]
        assert_matches(ours.start(), T5EncoderModel.from_pretrained(folder), ids)


@pytest.mark.parametrize(
    ("kind", "file", "change", "status"),
    [
        ("clip", "text_encoder/config.json", {"hidden_act": "mish"}, Status.UNSUPPORTED),
        ("clip", "text_encoder/config.json", {"num_hidden_layers": 2}, Status.BAD_FILE),
        ("t5", "text_encoder_2/config.json", {"model_type": "umt5"}, Status.UNSUPPORTED),
        ("t5", "text_encoder_2/config.json", {"feed_forward_proj": "relu"}, Status.UNSUPPORTED),
        ("t5", "tokenizer_2/tokenizer_config.json", {"padding_side": "left"}, Status.UNSUPPORTED),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused(pipeline, tmp_path, kind, file, change, status):
    edit_json(shutil.copytree(pipeline, tmp_path / "copy") / file, **change)
    with refused(status, file, *change):
        Encoder(tmp_path / "copy", kind)


@pytest.mark.parametrize("extra", ["0.SelfAttention.q.lora_A.weight", "0.SelfAttention.o.bias", "2.extra.weight"])
def test_so_is_a_tensor(tmp_path, extra):
    save_file(tiny_pipeline.t5_tensors() | {f"encoder.block.0.layer.{extra}": np.ones(64, np.float16)}, tmp_path / "t5")
    with refused(Status.UNSUPPORTED, extra):
        Encoder(tmp_path / "t5", "t5", load_tokenizer=0)


@pytest.mark.full
@every_capability
def test_every_kernel_compiles(pipeline, tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    for kind, precision in [("clip", "bf16"), ("t5", "fp8")]:
        with Encoder(pipeline, kind, Backend("cuda", precision)) as ours:
            tensors.precompile(
                "flux_text", native.flux_text_config, tmp_path, capability, model=ours.model, max_tokens=8
            )
    names = assert_no_warning_and_few_spills(caplog.messages)
    assert {"attention_biased", "embed_tokens", "end_row", "finish", "widen_rows"} < set(names)


@pytest.mark.gpu
@pytest.mark.skipif(SIMULATED, reason="needs PyTorch's graphs")
@pytest.mark.parametrize("kind", SMALL)
def test_a_graph_replays_on_changed_ids_and_a_side_stream_is_not_waited_for(saved, kind):
    with Encoder(saved[kind][1], kind, HOPPER, load_tokenizer=0) as ours:
        args, buffers = ours.start(max_tokens=LONGEST[kind]).prepare(random_ids(77))
        graph, states = torch.cuda.CUDAGraph(), buffers["hidden_states"]
        with torch.cuda.graph(graph):
            lib.flux_text_forward(ours.engine, args, tensors.stream_of("cuda"))
        assert np.isnan(states.read()).all()
        for seed in (1, 2):
            buffers["token_ids"].write(ids := random_ids(77, seed))
            graph.replay()
            torch.cuda.synchronize()
            assert np.array_equal(states.read(), wanted := ours(ids)["hidden_states"])
        states.fill()
        with tensors.behind_a_slow_kernel():
            lib.flux_text_forward(ours.engine, args, tensors.stream_of("cuda"))
        assert np.array_equal(states.read(), wanted)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(pipeline, tool):
    sanitize(tool, Path(__file__).with_name("text_sanitizer_run.py"), pipeline)
