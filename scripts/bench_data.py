"""Measures `megapack prepare` on some input and on ten times as much, and opening a very large index.

python scripts/bench_data.py [--tokenizer HuggingFaceTB/SmolLM2-135M] [--mib 10] [--documents 10000000]
"""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megapack.data.builtin import StandardLibrary
from megapack.data.config import DataConfig
from megapack.data.index import HEADER, MAGIC, VERSION
from megapack.data.stream import open_data

# The peak is asked of /proc, since getrusage's includes that of the process which started this one.
MEASURED_PREPARE = """
import resource, sys
from megapack.cli import main
main(["prepare", *sys.argv[1:]])
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak) * 1024, sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
"""


def write_text(path: Path, size: int) -> None:
    """About `size` bytes of JSONL: the same 4 KiB openings of the standard library's files, over and over."""
    texts = [file.read_bytes()[:4096].decode(errors="ignore") for file in StandardLibrary(256, None).files[:500]]
    with path.open("w") as out:
        for text in itertools.cycle(texts):
            if (size := size - out.write(json.dumps({"text": text}) + "\n")) <= 0:
                return


def measure_prepare(folder: Path, size: int, tokenizer: str) -> tuple[int, float, float]:
    """Peak resident bytes, seconds, and processor seconds."""
    write_text(folder / "text.jsonl", size)
    keys = [f"prepare.input={folder}/text.jsonl", f"prepare.out={folder}/text", f"data.tokenizer={tokenizer}"]
    began = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", MEASURED_PREPARE, *keys], capture_output=True, text=True)
    if output.returncode:
        raise SystemExit(output.stderr)
    peak, processor = output.stdout.split()[-2:]
    return int(peak), time.perf_counter() - began, float(processor)


def write_large_index(prefix: Path, documents: int) -> NDArray[np.int32]:
    """A real index over a sparse .bin of zeros. Returns the lengths."""
    lengths = np.random.default_rng(0).integers(4, 1000, documents, np.int32)
    ends = 2 * np.cumsum(lengths, dtype=np.int64)
    with Path(f"{prefix}.idx").open("wb") as index:
        index.write(HEADER.pack(MAGIC, VERSION, 8, documents, documents + 1))
        for array in (lengths, ends - 2 * lengths, np.arange(documents + 1, dtype=np.int64)):
            index.write(array.data)
    with Path(f"{prefix}.bin").open("wb") as tokens:
        tokens.truncate(int(ends[-1]))
    return lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--mib", type=int, default=10)
    parser.add_argument("--documents", type=int, default=10_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for mib in (options.mib, 10 * options.mib):
            peak, seconds, processor = measure_prepare(Path(folder), mib << 20, options.tokenizer)
            print(f"prepare {mib} MiB: peak {peak / 2**20:.0f} MiB, {seconds:.1f} s, {processor / seconds:.1f} cores")
        lengths = write_large_index(Path(folder, "large"), options.documents)
        began = time.perf_counter()
        data = open_data(DataConfig(path=f"{folder}/large", step_tokens=4_194_304), 256, 0)
        opened = time.perf_counter()
        step = data.step(data.start)
        print(
            f"open {len(lengths):,} documents ({2 * lengths.sum() / 2**30:.1f} GiB): {opened - began:.2f} s; "
            f"find a step of {len(step.lengths):,}: {time.perf_counter() - opened:.3f} s"
        )


if __name__ == "__main__":
    main()
