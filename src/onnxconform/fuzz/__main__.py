"""Writes the index of the operators that each form reaches."""

from onnxconform.fuzz.reach import write_index

if __name__ == "__main__":
    write_index()
