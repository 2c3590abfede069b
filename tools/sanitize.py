"""Runs tests/python/kernel_calls.py, which launches every kernel, under compute-sanitizer.

It fails on any report or wrong result. It builds nothing, and needs a Python that can import
blockscale.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import fnmatch
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUITE = ROOT / "tests/python/kernel_calls.py"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))

# With their own arguments.
TOOLS = {
    "memcheck": ["--padding=1024"],
    "synccheck": [],
    "racecheck": ["--racecheck-num-workers=2"],
}
ARGUMENTS = [
    "--kernel-name=kns=blockscale",
    "--error-exitcode=1",
    "--report-api-errors=no",  # callers check them, and PyTorch's own probes would count
    "--show-backtrace=device",
    "--print-limit=1000",
    "--max-connections=64",
]
# Without its cache, PyTorch allocates exactly each tensor's bytes.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
PREFIX = "========="
CLEAN_SUMMARY = re.compile(rf"^{PREFIX} \w+ SUMMARY: 0 ", re.MULTILINE)


@dataclasses.dataclass
class Job:
    """One process."""

    tool: str
    calls: list[str]
    log: Path
    status: int | None = None  # which it keeps if the time runs out
    seconds: float = 0
    output: str = ""

    def run(self, sanitizer: str, extra: list[str], timeout: float | None) -> None:
        command = [sanitizer, f"--tool={self.tool}", *ARGUMENTS, *TOOLS[self.tool], *extra]
        start = time.monotonic()
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [*command, sys.executable, SUITE, *self.calls],
                stdout=log,
                stderr=log,
                env=os.environ | ENVIRONMENT,
            )
            try:
                self.status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                kill_with_children(process.pid)
                process.wait()
        self.seconds = time.monotonic() - start
        self.output = self.log.read_text(errors="replace")

    def passed(self) -> dict[str, float]:
        """With the seconds that each call took."""
        found = re.findall(r"^passed (\S+) ([\d.]+)$", self.output, re.MULTILINE)
        return {name: float(seconds) for name, seconds in found}

    def failure(self) -> str | None:
        passed = self.passed()
        missing = [name for name in self.calls if name not in passed]
        if self.status == 0 and not missing and CLEAN_SUMMARY.search(self.output):
            return None
        ending = "ran out of time" if self.status is None else f"exit status {self.status}"
        if missing:
            ending += f"; {len(missing)} did not pass: {' '.join(missing[:3])}"
        elif self.status == 0:
            ending += ", but no summary of 0 errors"
        return f"{self.log}: {ending}"


def kill_with_children(pid: int) -> None:
    """The sanitizer's target would outlive it, and keep the GPU."""
    try:
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
        os.kill(pid, signal.SIGKILL)
    except (FileNotFoundError, ProcessLookupError):
        return
    for child in children:
        kill_with_children(child)


def reports(output: str) -> list[str]:
    """The kind of each of the sanitizer's reports, and its kernel if it names one."""
    text = "\n".join(re.findall(rf"^{PREFIX} ?(.*)", output, re.MULTILINE))
    found = []
    for report in re.findall(r"^\S.*(?:\n .*)*", text, re.MULTILINE):
        title = report.splitlines()[0]
        if re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY|.*returned an error", title):
            continue
        title = re.sub(r" (between|of size) .*", "", title)
        places = re.findall(r"Device Frame: *(.+?)\+0x", report)[-1:]
        places = places or re.findall(r"\bat (.+?)\+0x", report)
        found.append(f"{title} in {short_name(places[0])}" if places else title)
    return found


def short_name(kernel: str) -> str:
    kernel = re.sub(r"^void |blockscale::|gpu::|\(anonymous namespace\)::|<unnamed>::", "", kernel)
    kernel = re.sub(r"(?<=[<\s])\([\w:]+\)", "", kernel)  # casts
    return kernel.partition("(")[0]


def summarize(tool: str, jobs: list[Job]) -> bool:
    """Prints what the tool found, and returns whether that is nothing."""
    counts = collections.Counter(report for job in jobs for report in reports(job.output))
    failures = [failure for job in jobs if (failure := job.failure())]
    times = sorted(((s, name) for job in jobs for name, s in job.passed().items()), reverse=True)
    is_clean = not counts and not failures
    print(
        f"{tool}: {'clean' if is_clean else 'FAILED'}; {len(times)} of "
        f"{sum(len(job.calls) for job in jobs)} calls passed, {len(counts)} distinct reports; "
        f"processes took {' '.join(f'{job.seconds:.0f}' for job in jobs)} s"
    )
    if times:
        print("  slowest:", ", ".join(f"{name} {s:.1f} s" for s, name in times[:3]))
    for line in [f"{count} x {report}" for report, count in sorted(counts.items())] + failures:
        print(f"  {line}")
    return is_clean


def find_calls(patterns: list[str], skipped: list[str]) -> list[str]:
    listing = subprocess.run([sys.executable, SUITE], capture_output=True, text=True, check=False)
    if listing.returncode != 0:
        sys.exit(f"sanitize: {listing.stderr.strip()}")
    names = listing.stdout.split()
    for pattern in patterns + skipped:
        if not fnmatch.filter(names, pattern):
            sys.exit(f"sanitize: no call matches {pattern!r}; {SUITE} lists them")
    chosen = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
    chosen -= {name for pattern in skipped for name in fnmatch.filter(names, pattern)}
    if not chosen:
        sys.exit("sanitize: --skip leaves no call")
    return [name for name in names if name in chosen]


def plan_jobs(tool: str, calls: list[str], processes: int, logs: Path) -> list[Job]:
    count = min(processes, len(calls))
    return [Job(tool, calls[i::count], logs / f"{tool}-{i}.log") for i in range(count)]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    add("--calls", nargs="+", default=["*"], metavar="GLOB", help="such as 'gemm-fp8-*'")
    add("--skip", nargs="+", default=[], metavar="GLOB", help="calls to leave out")
    add("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 8), help="at once")
    add("--logs", type=Path, default=ROOT / "build/sanitizer-logs", help="a folder")
    add("--timeout", type=float, help="seconds for each process")
    add("--sanitizer", help="by default compute-sanitizer, on the PATH or in CUDA_HOME")
    add("--extra", type=shlex.split, default=[], help="for the sanitizer, as --extra='--name=1'")
    arguments = parser.parse_args(argv)
    if arguments.processes < 1:
        parser.error(f"--processes must be at least 1, got {arguments.processes}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    arguments = parse(argv)
    search_path = os.pathsep.join([*os.get_exec_path(), str(TOOLKIT / "bin")])
    name = arguments.sanitizer or "compute-sanitizer"
    sanitizer = shutil.which(name, path=search_path)
    if sanitizer is None:
        sys.exit(f"sanitize: found no {name}; it comes with the CUDA toolkit (see --sanitizer)")
    calls = find_calls(arguments.calls, arguments.skip)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    print(f"sanitize: {len(calls)} calls, logs in {arguments.logs}", flush=True)
    verdicts = []
    # One at a time: processes take turns on the GPU, and racecheck's turns are long.
    for tool in (tool for tool in TOOLS if tool in arguments.tools):
        jobs = plan_jobs(tool, calls, arguments.processes, arguments.logs)
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: job.run(sanitizer, arguments.extra, arguments.timeout), jobs))
        verdicts.append(summarize(tool, jobs))
    print(f"sanitize: {'clean' if all(verdicts) else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
