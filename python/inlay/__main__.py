"""Inlay's commands."""

import argparse
import json
import re
import sys
from pathlib import Path

from . import __version__, _doctor, _image_command, _native, _precompile, _terminal
from ._language_model import LanguageModel


def _run_doctor(_options: argparse.Namespace) -> None:
    diagnosis = _doctor.diagnose()
    print(f"Inlay {__version__}: {_native.PATH}\n{diagnosis.report}\n{_doctor.verdict(diagnosis.missing)}")
    sys.exit(bool(diagnosis.missing))


def _run_precompile(options: argparse.Namespace) -> None:
    cache = options.cache.expanduser()
    for line in _precompile.precompile(options.engine, dict(options.settings), options.capabilities, cache):
        print(line, flush=True)


def _run_convert(options: argparse.Namespace) -> None:
    try:
        from ._convert import convert
    except ImportError as error:
        sys.exit(f"error: {error}; run `pip install torch safetensors`")
    for path in convert(options.folder.expanduser()):
        print(f"Wrote {path}")


def _run_chat(options: argparse.Namespace) -> None:
    settings = {"max_context": options.max_context, "max_conversations": 1, "drafts": options.drafts}
    with LanguageModel(options.model, options.device, options.precision, **settings) as model:
        turn = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "seed")}
        _terminal.talk(model, options.system, options.variables, turn)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _capabilities(text: str) -> list[int]:
    parts = [re.fullmatch(r"(?:sm_)?(\d\d?)\.?(\d)a?", part.strip()) for part in re.split("[,;]", text)]
    if not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of compute capabilities, such as 86,89,120")
    return [int(part[1] + part[2]) for part in parts if part]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inlay", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    purpose = "show the driver, GPUs, libraries and cache that are found; fails if CUDA lacks anything"
    commands.add_parser("doctor", help=purpose, description=purpose).set_defaults(run=_run_doctor)

    purpose = "fill a kernel cache for one engine; needs NVRTC but no GPU"
    command = commands.add_parser("precompile", help=purpose, description=purpose)
    command.set_defaults(run=_run_precompile)
    command.add_argument("engine", choices=_precompile.ENGINES)
    command.add_argument(
        "settings",
        nargs="*",
        type=_setting,
        metavar="NAME=VALUE",
        help="fields of the engine's config, of its model's config and of m3_shape; model= names a checkpoint",
    )
    command.add_argument("--cache", type=Path, required=True, metavar="FOLDER")
    command.add_argument(
        "--for", dest="capabilities", type=_capabilities, required=True, metavar="86,89", help="compute capabilities"
    )

    purpose = "write a model.safetensors beside each pytorch_model.bin of a checkpoint; needs PyTorch and safetensors"
    command = commands.add_parser("convert", help=purpose, description=purpose)
    command.set_defaults(run=_run_convert)
    command.add_argument("folder", type=Path)

    purpose = "talk to a language model; Ctrl-C stops a reply, and Ctrl-D ends the chat"
    command = commands.add_parser("chat", help=purpose, description=purpose)
    command.set_defaults(run=_run_chat)
    command.add_argument("model", help="a folder or a GGUF file, or on the hub owner/name or owner/name/file.gguf")
    command.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    command.add_argument("--precision", help="int8 or bf16; on the CPU also f32, and on CUDA f16")
    command.add_argument("--system", metavar="TEXT", help="the system message")
    command.add_argument("--variables", type=json.loads, metavar="JSON", help="for the chat template")
    command.add_argument("--max-context", type=int, metavar="TOKENS")
    command.add_argument("--max-new-tokens", type=int, metavar="TOKENS")
    command.add_argument("--temperature", type=float, help="0 is greedy; by default as the checkpoint says")
    command.add_argument("--seed", type=int)
    command.add_argument("--drafts", type=int, default=0, metavar="N", help="guessed tokens to verify in each step")

    purpose = "make an image from a prompt with FLUX.1; needs no PyTorch"
    command = commands.add_parser("image", help=purpose, description=purpose)
    command.set_defaults(run=_image_command.run)
    _image_command.add_arguments(command)

    options = parser.parse_args()
    try:
        options.run(options)
    except (OSError, ValueError, _native.InlayError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
