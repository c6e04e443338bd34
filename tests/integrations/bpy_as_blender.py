"""Stands for Blender's executable, with the bpy package: `python bpy_as_blender.py … --python script -- …`."""

import os
import runpy
import sys

import bpy

bpy.app.binary_path = os.environ["BLENDER_STAND_IN"]
runpy.run_path(sys.argv[sys.argv.index("--python") + 1], run_name="__main__")
