"""Running paper notebooks through papermill, with their progress in the terminal."""

import logging
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TextIO

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from reit_core.runtime.files import read_json, write_atomically
from reit_core.runtime.progress import BAR, NOTICE, STATUS_VARIABLE, notice
from reit_core.runtime.signals import stop_requests
from reit_study.resources import PAPER_NOTEBOOKS

STARTED_VARIABLE = "REIT_STARTED"
SECONDS_BETWEEN_LOG_LINES = 30


def reproduce(names: list[str], parameters: dict[str, Any], out: Path) -> None:
    """Execute each notebook into `out`, and write index.html. Under torchrun, rank 0 writes."""
    from reit_study.report.pages import render_notebook, write_index  # slow, and kernels need none

    writes = os.environ.get("RANK", "0") == "0"
    os.environ[STARTED_VARIABLE] = str(time.time())
    for name in names:
        notice(f"{name} ...")
        start, executed = time.monotonic(), out / "notebooks" / f"{name}.ipynb"
        if writes:
            executed.parent.mkdir(parents=True, exist_ok=True)
            (out / "pages" / f"{name}.json").unlink(missing_ok=True)
        try:
            _execute(name, parameters | {"out": str(out)}, executed if writes else None)
        finally:
            if writes and executed.exists():
                render_notebook(executed)
                write_index(out)
        notice(f"  done in {_duration(time.monotonic() - start)}")
    if writes:
        print(out / "index.html")


def dry_run(names: list[str], parameters: dict[str, Any]) -> None:
    """Print how long each notebook should take from nothing. A shared result counts once."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("--dry-run times one device. Run it without torchrun.")
    seen: dict[str, float] = {}
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        for name in names:
            notice(f"timing {name} ...")
            _execute(name, parameters | {"out": folder, "dry_run": True}, None)
            stages = {"train": 0.0, "attack": 0.0, "measure": 0.0}
            for key in read_json(results / f"{name}.json", "study")["records"].values():
                record = read_json(results / "records" / f"{key}.json", "record")
                stages[record["request"]["kind"]] += 0 if key in seen else record["seconds"]
                seen[key] = record["seconds"]
            lines.append(f"{name:<12}" + "".join(f"{_duration(s):>12}" for s in stages.values()))
    print(f"{'':<12}{'training':>12}{'attacks':>12}{'other':>12}", *lines, sep="\n")
    print(f"Expected total: {_duration(sum(seen.values()))} on one device, if attacks that stop "
          "early run on for half of the images.")  # fmt: skip


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _execute(name: str, parameters: dict[str, Any], executed: Path | None) -> None:
    kernels: list[AsyncKernelManager] = []

    class Kernel(AsyncKernelManager):
        """This interpreter, whichever "python3" kernel the user has installed."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
            # A private socket file where its path can be short enough; TCP is open to other users.
            if os.name == "posix" and len(folder) < 90:
                self.transport, self.ip = "ipc", str(Path(folder, "kernel"))
            kernels.append(self)

        async def _async_interrupt_kernel(self) -> None:
            # Shutting down interrupts first, and a kernel that has just finished may log an error.
            if not self.shutting_down:
                await super()._async_interrupt_kernel()

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, stop_requests() as stop:
        status, output = Path(folder, "status"), Path(folder, "output.ipynb")
        os.environ[STATUS_VARIABLE] = str(status)
        # papermill reads braces in a path as a template.
        source, target = (
            str(p).replace("{", "{{").replace("}", "}}")
            for p in (PAPER_NOTEBOOKS / f"{name}.ipynb", output)
        )
        # In a thread, papermill leaves the signals to us.
        with ThreadPoolExecutor(1) as pool, status.open("w+", encoding="utf-8") as lines:
            options = {"progress_bar": False, "kernel_manager_class": Kernel, "start_timeout": 300}
            job = pool.submit(papermill.execute_notebook, source, target, parameters, **options)
            terminal = _Terminal(lines)
            while not wait([job], timeout=0.25).done:
                terminal.update()
                # Again and again, since a kernel between two cells ignores it.
                if stop.is_set() and kernels and kernels[0].has_kernel:
                    run_sync(kernels[0].interrupt_kernel)()
                    wait([job], timeout=2)
            terminal.update(last=True)
        del os.environ[STATUS_VARIABLE]
        if executed is not None and output.exists():
            write_atomically(executed, output.read_bytes())
    error = job.exception()
    if stop.is_set():
        raise KeyboardInterrupt(f"Stopped in {name}. Run the same command again to resume.")
    if error is not None:
        cause, place = f"{type(error).__name__}: {error}", name
        if isinstance(error, papermill.PapermillExecutionError):
            cause, place = error.evalue or error.ename, f"{name}, code cell {error.exec_count}"
        partial = f" Partial output: {executed}" if executed else ""
        raise ChildProcessError(f"{cause}\nIn {place}.{partial}")


class _Terminal:
    """Shows a kernel's notices, and its bar: live in a terminal, and now and then in a log."""

    def __init__(self, lines: TextIO) -> None:
        self.lines, self.live = lines, sys.stderr.isatty()
        self.logged = time.monotonic()

    def update(self, last: bool = False) -> None:
        erase = "\r\033[K" if self.live else ""
        for line in self.lines.read().splitlines():
            if line.startswith(NOTICE):
                print(f"{erase}  {line.removeprefix(NOTICE)}", file=sys.stderr)
            elif self.live:
                shown = line.removeprefix(BAR)[: shutil.get_terminal_size().columns - 3]
                print(f"{erase}  {shown}", end="", file=sys.stderr, flush=True)
            elif time.monotonic() - self.logged > SECONDS_BETWEEN_LOG_LINES:
                print(f"  {line.removeprefix(BAR)}", file=sys.stderr)
                self.logged = time.monotonic()
        if last:
            print(erase, end="", file=sys.stderr, flush=True)
