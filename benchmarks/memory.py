"""Measure resident memory during a run of ten times the default length: python benchmarks/memory.py (Linux)"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def sample_memory(output_directory):
    """Train, and return the number of logged iterations and the resident megabytes, once per second."""
    arguments = ["train", "cartpole", "--steps", "30M", "--quiet", "--no-report", "--out", output_directory]
    process = subprocess.Popen([sys.executable, "-m", "feeler", *arguments], stdout=subprocess.DEVNULL)
    log_path = Path(output_directory, "metrics.jsonl")
    samples = []
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if log_path.exists() and "VmRSS:" in status:
            kilobytes = int(status.split("VmRSS:")[1].split()[0])
            samples.append((log_path.read_bytes().count(b"\n"), kilobytes / 1024))
        time.sleep(1)
    return samples


def main():
    with tempfile.TemporaryDirectory() as directory:
        samples = sample_memory(directory)
    total_iterations = samples[-1][0]
    for fraction in (0.1, 0.3, 0.5, 0.7, 0.9):
        megabytes = next(size for iterations, size in samples if iterations >= fraction * total_iterations)
        print(f"At {fraction:.0%} of the run: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
