"""The Encoder in the place of a SentenceTransformer, against that class."""

import copy
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer, SimilarityFunction, quantize_embeddings

import inlay
from inlay import Status
from tests.client import CPU, SIMULATED, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import GRANITE, PASSAGES
from tests.support import refused, run_python

TEXTS = [*PASSAGES[:3], "", "Größe"]
SETTINGS = "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """With every setting that the constructor can override."""
    saved = {"prompts": {"query": "ask: ", "title": "title: "}, "default_prompt_name": "title"}
    saved |= {"truncate_dim": 96, "similarity_fn_name": "manhattan"}
    return checkpoints.save_sentence(tmp_path_factory.mktemp("sentence"), tiny, "mean", True, 40, **saved)


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "own")


def both(folder, **options):
    return [kind(str(folder), device="cpu", **options) for kind in (inlay.Encoder, SentenceTransformer)]


@pytest.fixture(scope="module")
def models(folder):
    return both(folder)


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    ours, expected = np.asarray(ours), np.asarray(expected)
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    assert relative_error(ours, expected) <= CPU.tolerance


CALLS = [
    {"batch_size": 2, "normalize_embeddings": False, "show_progress_bar": False, "device": "cpu"},
    {"normalize_embeddings": True, "truncate_dim": 16},
    {"truncate_dim": 1000, "prompt_name": "query"},
    {"convert_to_tensor": True, "prompt": ""},
    {"convert_to_numpy": False, "prompt": "mine: "},
]


@pytest.mark.parametrize("options", CALLS, ids=str)
def test_calls(models, options):
    for method, texts in [("encode", TEXTS), ("encode_query", TEXTS[0]), ("encode_document", TEXTS[:1])]:
        assert_same(*(getattr(model, method)(inputs=texts, **options) for model in models))


def test_copies_and_tensors_are_on_the_encoders_device(device, tiny):
    with inlay.Encoder(tiny, torch.device(device.engine_device), max_tokens=40) as encoder:
        array = encoder.encode(TEXTS)
        assert (copy.copy(encoder).encode(TEXTS) == array).all()
        if SIMULATED:
            pytest.skip("PyTorch has no GPU under the stand-in")
        tensor = encoder.encode(TEXTS, convert_to_tensor=True)
        scores = encoder.similarity(array, tensor)
    assert tensor.device.type == scores.device.type == device.device and (tensor.cpu().numpy() == array).all()


def test_settings_of_the_constructor_and_as_attributes(folder):
    given = {"prompts": {"query": "", "title": None, "text": "text: "}, "default_prompt_name": "text"}
    models = both(folder, **given, truncate_dim=200, similarity_fn_name=SimilarityFunction.DOT)

    def compare():
        for name in ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name", "max_seq_length"):
            assert getattr(models[0], name) == getattr(models[1], name)
        assert models[0].get_sentence_embedding_dimension() == models[1].get_embedding_dimension()
        assert_same(*(model.encode(TEXTS) for model in models))

    compare()
    changes = {"truncate_dim": 8, "max_seq_length": 9, "default_prompt_name": None, "similarity_fn_name": None}
    for name, value in changes.items():
        for model in models:
            setattr(model, name, value)
        compare()
    for model in models:
        model.prompts["new"], model.default_prompt_name = "new: ", "new"
    with models[0].truncate_embeddings(None), models[1].truncate_embeddings(None):
        compare()
    compare()


def test_max_seq_length_may_pass_the_default_capacity(tmp_path):
    encoder = checkpoints.save_small(tmp_path / "bare", num_hidden_layers=1, max_position_embeddings=2100)
    models = both(checkpoints.save_sentence(tmp_path / "long", encoder, max_seq_length=40))
    for model in models:
        model.max_seq_length = 2100
    assert_same(*(model.encode(" ".join(PASSAGES * 9)) for model in models))
    with pytest.raises(ValueError, match=r"max_seq_length is 65; .* at most 64"):
        inlay.Encoder(encoder, max_tokens=64).max_seq_length = 65


@pytest.mark.parametrize("precision", ["int8", "uint8", "binary", "ubinary"])
def test_quantised_vectors(models, precision):
    texts = [f"{number} {passage[:number]}" for number in range(7) for passage in PASSAGES]
    for some in (texts, []):
        ours = models[0].encode(some, precision=precision, truncate_dim=20)
        expected = quantize_embeddings(models[0].encode(some, truncate_dim=20), precision)
        assert ours.dtype == expected.dtype and np.array_equal(ours, expected)


@pytest.mark.parametrize("name", [None, "cosine", "dot", "euclidean"])
def test_similarities_of_random_vectors(models, name):
    ours, theirs = map(copy.copy, models)
    if name:
        ours.similarity_fn_name = theirs.similarity_fn_name = name
    generator = np.random.default_rng(0)
    for rows, width in generator.integers(2, 40, (5, 2)):
        a, b = generator.normal(size=(2, rows, width)).astype(np.float32)
        a[1], tensor = 0, torch.from_numpy(b)
        for first, second in [(a, b), (a[0], b[1:]), (a.tolist()[0], list(b)), (a, tensor), (tensor[0].half(), a)]:
            scores, expected = ours.similarity(first, second), theirs.similarity(first, second)
            assert torch.is_tensor(scores) == (torch.is_tensor(first) or torch.is_tensor(second))
            assert scores.shape == expected.shape and np.allclose(scores, expected, 1e-5, 1e-5)
        expected = theirs.similarity_pairwise(a, b)
        assert_same(ours.similarity_pairwise(a, b), expected.numpy())
        assert_same(ours.similarity_pairwise(a, list(tensor)), expected)
    with pytest.raises(ValueError, match="rows of one length"):
        ours.similarity(a, b[:, 1:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_settings_are_read_as_editors_save_them(models, own_folder, encoding):
    (own_folder / SETTINGS).write_text((own_folder / SETTINGS).read_text(), encoding, newline="\r\n")
    encoder = inlay.Encoder(own_folder)
    assert encoder.similarity_fn_name == "manhattan" and (encoder.encode(TEXTS) == models[0].encode(TEXTS)).all()


def test_documents_take_a_passage_prompt(own_folder):
    checkpoints.edit_json(own_folder / SETTINGS, prompts={"passage": "passage: "}, default_prompt_name=None)
    encoder = inlay.Encoder(own_folder)
    assert (encoder.encode_document("a") == encoder.encode("a", prompt="passage: ")).all()


REFUSED = [
    {"output_value": "token_embeddings"},
    {"output_value": None},
    {"batch_size": 0},
    {"truncate_dim": -1},
    {"truncate_dim": 4, "dimension": 8},
    {"normalize_embeddings": True, "normalize": False},
    {"precision": "f16"},
    {"device": "cuda"},
    {"pool": {}},
    {"processing_kwargs": {}},
    {"prompt_name": "absent"},
    {"prompt_name": "query", "prompt": "a"},
]


@pytest.mark.parametrize("options", REFUSED, ids=str)
def test_what_a_call_cannot_apply_is_refused_by_name(models, options):
    with pytest.raises((ValueError, TypeError, inlay.InlayError), match=next(iter(options))):
        models[0].encode(TEXTS, **options)


def test_what_the_constructor_cannot_apply_is_refused_by_name(own_folder):
    inlay.Encoder(model_name_or_path=own_folder, device=None, trust_remote_code=True).close()
    checkpoints.edit_json(own_folder / "config.json", auto_map={"AutoModel": "own.Model"})
    bad = {"trust_remote_code": True, "default_prompt_name": "absent", "similarity_fn_name": "maxsim"}
    for name, value in {**bad, "truncate_dim": 0, "model_kwargs": {"dtype": "float16"}}.items():
        with pytest.raises((ValueError, TypeError, inlay.InlayError), match=name):
            inlay.Encoder(own_folder, **{name: value})


def test_show_progress_bar(models, capfd):
    models[0].encode(TEXTS, show_progress_bar=True)
    assert "5/5" in capfd.readouterr().err


def test_a_pool_gives_the_same_bits_in_order(models):
    encoder, texts = models[0], PASSAGES + TEXTS
    expected, pool = encoder.encode_query(texts), encoder.start_multi_process_pool(["cpu", "cpu"])
    cut_count = encoder.cut_count
    assert encoder.encode([], pool=pool).shape == (0, 96)
    assert (encoder.encode_multi_process(texts, pool, prompt_name="query", chunk_size=2) == expected).all()
    assert encoder.cut_count == cut_count > 2
    with refused(Status.INVALID_ARGUMENT, "starts at text 2: ", "texts[1]"):
        encoder.encode(["a", "b", "c", "\udc80"], pool=pool, chunk_size=2)
    inlay.Encoder.stop_multi_process_pool(pool)
    assert (encoder.encode_query(texts, device=["cpu"] * 3) == expected).all()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_settings_and_a_life_of_its_own(folder, duplicate, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with inlay.Encoder(folder.name, precision="int8", prompts={"title": "other: "}) as encoder:
        encoder.max_seq_length, encoder.truncate_dim = 12, 24
        expected, used, unused = encoder.encode(TEXTS), duplicate(encoder), duplicate(encoder)
    monkeypatch.chdir(folder)
    assert (used.dimension, used.max_length) == (24, 12) and (duplicate(used).encode(TEXTS) == expected).all()
    unused.close()
    with refused(Status.INVALID_HANDLE, "closed"):
        unused.encode(TEXTS)


def test_a_copy_refuses_files_that_have_changed(own_folder):
    pickled = pickle.dumps(inlay.Encoder(own_folder))
    (own_folder / "results.json").write_text("{}")
    assert len(pickled) < 10_000 and pickle.loads(pickled).encode("a").shape == (96,)
    checkpoints.replace_tensor(own_folder, "final_norm.weight", torch.neg)
    with refused(Status.BAD_FILE, "model.safetensors is missing, new or modified"):
        pickle.loads(pickled).encode("a")


def test_a_copy_fetches_the_same_commit_where_the_hubs_folder_is_absent(own_folder, monkeypatch):
    asked, places = [], [own_folder, own_folder.with_name("elsewhere")]

    def download(name, revision, allow_patterns, **options):
        asked.append((name, revision, options))
        return str(places[len(asked) - 1])

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    encoder = inlay.Encoder(GRANITE, cache_folder="models", token="a secret", local_files_only=True)
    own_folder.rename(places[1])
    pickled = pickle.dumps(encoder)
    assert b"a secret" not in pickled and (pickle.loads(pickled).encode("a") == encoder.encode("a")).all()
    given = {"cache_dir": "models", "token": "a secret", "local_files_only": True}
    assert asked == [(GRANITE, None, given), (GRANITE, own_folder.name, {})]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_worker_processes_without_pytorch(models, folder, method):
    code = """
import json, multiprocessing, sys, warnings
import inlay
warnings.filterwarnings("ignore", ".*fork")
encoder, texts = inlay.Encoder(sys.argv[1], max_threads=2), json.loads(sys.argv[3])
vectors, context = encoder.encode(texts, normalize_embeddings=True), multiprocessing.get_context(sys.argv[2])
assert encoder.similarity(vectors, vectors).shape == (len(texts), len(texts))
with context.Pool(1) as pool:
    print(json.dumps([vector.tolist() for vector in pool.map(encoder.encode, texts)]))
# A fork inherits its target, and does not pickle it.
worker = context.Process(target=encoder.encode, args=[texts])
worker.start(), worker.join()
assert worker.exitcode == 0 and "torch" not in sys.modules
"""
    assert (json.loads(run_python(code, folder, method, json.dumps(TEXTS))) == models[0].encode(TEXTS)).all()
