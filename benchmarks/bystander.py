"""What the plugin costs a project that does not use it: pytest with it and without, in turns."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 30
SIDES = {"with": (), "without": ("-p", "no:onnxconform")}


def seconds(folder: str, options: tuple[str, ...]) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tests = (f"def test_{number}(): pass\n" for number in range(100))
        Path(folder, "test_plain.py").write_text("".join(tests))
        rounds = [[seconds(folder, options) for options in SIDES.values()] for _ in range(ROUNDS)]
    loaded, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"100 empty tests: {1000 * plain:.0f} ms without the plugin, {1000 * loaded:.0f} with it")
    print(f"{loaded / plain:.3f} times as long")


if __name__ == "__main__":
    main()
