"""llama.cpp's programs, which `make test-full` installs from conda-forge."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import pytest

PREFIX = Path(os.environ.get("INLAY_LLAMA_CPP", Path(__file__).parents[2] / "build/llama.cpp"))


def run(program, *arguments, text=None):
    path = PREFIX / "bin" / program
    if not path.exists():
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([path, *map(str, arguments)], input=text and text.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode()


def quantise(source, path, kind, *options):
    """`kind` is a type, or a mix such as Q4_K_M."""
    run("llama-quantize", *options, source, path, kind, 2)
    return Path(path)


def tokenize(path, text):
    """Control tokens in the text are taken as such, and there is no start token."""
    return json.loads(run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape", text=text))


def results(path, text, folder, *options):
    """The text's ids, and a row of logits for each."""
    output = Path(folder) / "results.gguf"
    run("llama-results", "-m", path, "-p", text, "-o", output, "-c", 512, "-t", 1, *options)
    tensors = {tensor.name: tensor.data.copy() for tensor in gguf.GGUFReader(output).tensors}
    return tensors["tokens"].tolist(), tensors["logits"].reshape(len(tensors["tokens"]), -1)
