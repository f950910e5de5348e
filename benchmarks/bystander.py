"""What the plugin costs a project that does not use it: pytest with it and without."""

import random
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
        # Shuffled, since a machine's noise can fall in step with sides that take strict turns.
        turns = random.Random(0).sample(list(SIDES), 2 * ROUNDS, counts=[ROUNDS, ROUNDS])
        times = [(side, seconds(folder, SIDES[side])) for side in turns]
    loaded, plain = (statistics.median(t for s, t in times if s == side) for side in SIDES)
    print(f"100 empty tests: {1000 * plain:.0f} ms without the plugin, {1000 * loaded:.0f} with it")
    print(f"{loaded / plain:.3f} times as long")


if __name__ == "__main__":
    main()
