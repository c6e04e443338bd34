"""What transformers lays over tokenizer.json gives the same ids here, or is refused by name."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from inlay import Status
from tests.client import Host, open_model
from tests.mbert import checkpoints
from tests.mbert.checkpoints import edit_json
from tests.support import refused

TEXTS = [*checkpoints.AWKWARD_TEXTS, "the <q> tide <d>, a [MASK] and a[MASK]b", "The Moon pulls on the oceans."]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def ids(folder):
    with Host(folder, max_tokens=256) as host:
        return host.tokenize(TEXTS)


def token(content, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **unset, **flags}


def table(**changes):
    """That of tokenizer.json, as transformers 4 repeats it in tokenizer_config.json."""
    saved = json.loads(checkpoints.small_tokenizer().backend_tokenizer.to_str())["added_tokens"]
    return {str(entry.pop("id")): entry for entry in saved} | changes


NEXT = len(checkpoints.small_tokenizer())
CHANGES = {
    "split": {"split_special_tokens": True},
    "new entry": {"added_tokens_decoder": table(**{str(NEXT): token("<q>", lstrip=True)})},
    "other flags": {"added_tokens_decoder": table(**{"3": token("[MASK]", lstrip=True, special=True)})},
    "role": {"bos_token": "<q>", "unk_token": "<d>"},
    "own role": {"query_token": "<q>"},
    "extra": {"extra_special_tokens": ["<d>", "<q>"]},
    "named extra": {"extra_special_tokens": {"query_token": "<q>"}},
    "additional": {"additional_special_tokens": ["<q>", "<d>"]},
    "extra and split": {"extra_special_tokens": ["<q>"], "split_special_tokens": True},
}


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_a_setting_that_changes_the_ids_is_applied(tiny, folder, changes):
    edit_json(folder / "tokenizer_config.json", **changes)
    assert ids(folder) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids != ids(tiny)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("special_tokens_map.json", {"bos_token": "<q>", "unk_token": token("<d>", lstrip=True)}),
        ("added_tokens.json", {"<q>": NEXT + 1, "<d>": NEXT}),
    ],
)
def test_the_older_files_count_only_without_the_table(tiny, folder, name, content):
    (folder / name).write_text(json.dumps(content))
    assert ids(folder) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids != ids(tiny)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=table())
    assert ids(folder) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids == ids(tiny)


@pytest.mark.parametrize(
    "changes",
    [
        {"add_prefix_space": True},
        {"do_lower_case": True},
        {"add_bos_token": True, "add_eos_token": False, "bos_token": "[MASK]"},
        {"padding_side": "left", "clean_up_tokenization_spaces": True},
        {"split_special_tokens": False, "fix_mistral_regex": False, "mask_token": None},
    ],
    ids=str,
)
def test_what_transformers_ignores_changes_nothing(tiny, folder, changes):
    edit_json(folder / "tokenizer_config.json", **changes)
    assert ids(folder) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids == ids(tiny)


@pytest.mark.parametrize(
    ("field", "value"),
    [("fix_mistral_regex", True), ("fast_tokenizer_files", ["tokenizer.4.0.json"]), ("post_processor", {"type": "x"})],
)
def test_a_setting_that_replaces_a_part_is_refused(folder, field, value):
    edit_json(folder / "tokenizer_config.json", **{field: value})
    with refused(Status.UNSUPPORTED, "tokenizer_config.json", field):
        open_model(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [("added_tokens_decoder", {"first": token("<q>")}), ("mask_token", 4), ("split_special_tokens", "yes")],
)
def test_a_misshapen_setting_is_named(folder, field, value):
    edit_json(folder / "tokenizer_config.json", **{field: value})
    with refused(Status.BAD_FILE, "tokenizer_config.json", field):
        open_model(folder)


def test_truncation_on_the_left_is_refused_unless_the_config_overrides_it(tiny, folder):
    truncation = {"max_length": 9, "strategy": "LongestFirst", "stride": 0, "direction": "Left"}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    with refused(Status.UNSUPPORTED, "tokenizer.json", "truncation.direction"):
        open_model(folder)
    edit_json(folder / "tokenizer_config.json", truncation_side="right")
    assert ids(folder) == ids(tiny)
