"""Inlay's commands."""

import argparse
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inlay", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    converter = commands.add_parser(
        "convert",
        help="write a model.safetensors beside each pytorch_model.bin of a checkpoint; needs PyTorch and safetensors",
    )
    converter.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        from ._convert import convert

        for path in convert(options.folder.expanduser()):
            print(f"Wrote {path}")
    except ImportError as error:
        sys.exit(f"error: {error}; run `pip install torch safetensors`")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
