"""The stand-in driver's record of launches, on which `make launches` rests."""

import re

import pytest

from tests.support import run_python

FORWARD = """
import sys
from tests.client import Backend, Host
with Host(sys.argv[1], Backend("cuda", sys.argv[2]), max_tokens=32, load_tokenizer=0) as host:
    host.forward([[1, 2, 3]])
"""


@pytest.mark.full
@pytest.mark.xdist_group("native hosts")
def test_the_record_repeats_and_tells_kernels_of_one_name_apart(programs, tiny, tmp_path):
    def launches(name, precision):
        run_python(FORWARD, tiny, precision, **programs.fake_cuda(), FAKE_CUDA_LAUNCHES=tmp_path / name)
        lines = re.findall(r"(?m)\t(\w+) (.*)$", (tmp_path / name).read_text())
        return [{"name": kernel, **dict(pair.split("=") for pair in rest.split())} for kernel, rest in lines]

    first, other = launches("first", "f16"), launches("other", "bf16")
    assert first == launches("again", "f16")
    assert [launch["early"] for launch in first] == ["0"] + ["1"] * (len(first) - 1)
    assert {launch["cluster"] for launch in first if launch["name"] == "mbert_short_attention"} == {"4"}
    assert first[1]["name"] == "mbert_embed"
    assert [field for field in first[1] if first[1][field] != other[1][field]] == ["code"]
