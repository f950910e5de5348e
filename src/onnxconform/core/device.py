"""Whether a GPU or another device has raised an error in this process.

After most of CUDA's errors every later call fails too, so such a process gets no further check.
"""

has_failed = False
