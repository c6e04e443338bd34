"""Valgrind finds no error and no lost byte in the C and C++ examples."""

import pytest

import checkpoints
import mamba3_reference as reference
from inlay.mamba3 import Shape
from support import ROOT, build_c, require, run

pytestmark = pytest.mark.full
