"""Exits with 1 while the fault shows, and with 0 once it is gone."""

import pathlib
import sys
import onnxconform.cli


HERE = pathlib.Path(__file__).resolve().parent


arguments = ["replay", str(HERE), "--no-isolation"]
sys.exit(onnxconform.cli.main(arguments))
