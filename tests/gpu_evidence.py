"""`make gpu-evidence`: runs what a CUDA card can show, goes on past a failure, and fills a folder."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470  # in all
# A rehearsal computes on the CPU, and must not fail because that is slow or busy.
TIME_FACTOR = int(os.environ.get("DIVERGENCE_TEST_TIME_FACTOR", "1"))
MODELS = ("cnn", "bilstm", "encoder")  # of tests/support/portable.py
SIDES = {"default": "cuda", "exact": "cuda+tf32=off"}


def steps():
    """The arguments for Python, the exit statuses that are no failure, and the most seconds."""
    command, cnn = ["-m", "divergence"], "tests.support.portable:cnn"
    yield [*command, "devices"], (0,), 30
    yield [*command, "check", "--device", "cuda", "-o", "check.h5", "--markdown", "check.md"], (0, 1), 200
    for model in MODELS:
        for name, side in SIDES.items():
            path = f"{model}-{name}.h5"
            yield (
                [*command, "record", f"tests.support.portable:{model}", "--device", side, "-o", path],
                (0,),
                40,
            )
    tests = [str(ROOT / "tests" / path) for path in ("devices", "sides/frameworks/test_keras_gpu.py")]
    yield (
        ["-m", "pytest", *tests, "-m", "gpu", "-q", "-rsfE", "--tb=short", "-p", "no:cacheprovider"],
        (0,),
        200,
    )
    scratch = ["-o", "scratch.h5"]
    yield [*command, "compare", cnn, "--devices", "cpu,cuda", "--allow", "precision", *scratch], (0,), 40
    yield [*command, "compare", cnn, "--against", "cnn-exact.h5", *scratch], (0,), 40
    yield [*command, "repeat", cnn, "--device", "cuda", "--train", "--runs", "2", *scratch], (0, 1), 60


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(ROOT)]),
    }
    end, failures = time.monotonic() + SECONDS * TIME_FACTOR, 0
    with open(folder / "log.txt", "w", encoding="utf-8") as log:
        for arguments, statuses, most in steps():
            start = time.monotonic()
            try:
                done = subprocess.run(
                    [sys.executable, *arguments], cwd=folder, env=variables, stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT, timeout=max(min(most * TIME_FACTOR, end - start), 1),
                )  # fmt: skip
                status, output = done.returncode, done.stdout
            except subprocess.TimeoutExpired as error:
                status, output = "out of time", error.stdout or b""
            failures += status not in statuses
            words = " ".join(arguments[1:]).replace(str(ROOT), ".")
            grade = "ok" if status in statuses else "FAILED"
            line = f"{grade} ({status}, {time.monotonic() - start:.0f} s): {words}"
            print(line, flush=True)
            print(
                line, output.decode(errors="replace").replace(str(ROOT), "."), sep="\n", file=log, flush=True
            )
    (folder / "scratch.h5").unlink(missing_ok=True)
    print(f"The log and the traces are in {folder}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
