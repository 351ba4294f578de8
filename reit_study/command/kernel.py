"""Execute one notebook through papermill, with its progress in the terminal."""

import json
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from reit_core.runtime.deadline import OutOfTime
from reit_core.runtime.files import write_atomically
from reit_core.runtime.progress import BAR, NOTICE, STATUS_VARIABLE
from reit_core.runtime.settings import python_value, read_value
from reit_core.runtime.signals import stop_requests
from reit_study.resources import PAPER_NOTEBOOKS
from reit_study.settings.fields import Methods, is_weights_path
from reit_study.settings.run import NOTEBOOK_VARIABLE, PARAMETERS_VARIABLE

SECONDS_BETWEEN_LOG_LINES = 30
LONGEST_SOCKET_FOLDER = 90  # characters; the system's limit on the whole path is about 104
_AT_START = "--IPKernelApp.exec_lines=import reit_study.command.garbage as _g; _g.collect_rarely()"


def read_notebook(path: Path) -> Any:
    """Read an .ipynb or a jupytext .py, and check that it can take parameters."""
    try:
        if path.suffix == ".ipynb":
            notebook = nbformat.read(path, as_version=4)
        else:
            import jupytext

            notebook = jupytext.read(path)
    except (ValueError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook.") from error
    if not any("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells):
        raise ValueError(f'{path} has no cell tagged "parameters", so no setting could reach it.')
    notebook.metadata.kernelspec = {
        "name": "python3",
        "language": "python",
        "display_name": "Python 3",
    }
    return notebook


@dataclass
class Launch:
    """What a notebook's kernel shares with the rest of its run."""

    variables: dict[str, str] = field(default_factory=dict)  # of its environment
    stop: threading.Event = field(default_factory=threading.Event)
    in_company: bool = False  # other notebooks run at the same time, so its lines carry its name


def execute(
    path: Path, parameters: dict[str, Any], executed: Path | None, launch: Launch | None = None
) -> None:
    """Run the notebook, and leave it in `executed` as far as it got."""
    name, launch = path.stem, launch or Launch()
    # A user's notebook runs in its own folder, as in Jupyter. Ours read no files beside them.
    is_ours = path.parent == PAPER_NOTEBOOKS
    home = Path.cwd() if is_ours else path.parent.absolute()
    parameters = _with_absolute_paths(parameters)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, stop_requests() as signalled:
        source, output = Path(folder, "source.ipynb"), Path(folder, "output.ipynb")
        nbformat.write(read_notebook(path), source)
        # Modules in the caller's folder stay importable too.
        imports = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), "."]
        variables = launch.variables | {
            STATUS_VARIABLE: str(Path(folder, "status")),
            NOTEBOOK_VARIABLE: name,
            PARAMETERS_VARIABLE: json.dumps(parameters, default=str),
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in imports),
            "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # or ipykernel 6.17's debugger warns at length
        }

        def must_stop() -> bool:
            return signalled.is_set() or launch.stop.is_set()

        prefix = f"  {name}: " if launch.in_company else "  "
        error = _run_kernel(source, output, parameters, home, variables, must_stop, prefix)
        stopped = must_stop()
        if executed is not None and output.exists():
            write_atomically(executed, output.read_bytes())
    if stopped:
        raise KeyboardInterrupt(f"Stopped in {name}. Run the same command again to resume.")
    if error is None:
        return
    cause, place = f"{type(error).__name__}: {error}", name
    if isinstance(error, papermill.PapermillExecutionError):
        if error.ename == OutOfTime.__name__:
            raise OutOfTime
        cause, place = error.evalue or error.ename, f"{name}, code cell {error.exec_count}"
    partial = f" Partial output: {executed}" if executed else ""
    raise ChildProcessError(f"{cause}\nIn {place}.{partial}")


def _with_absolute_paths(parameters: dict[str, Any]) -> dict[str, Any]:
    """A relative path means the caller's folder, wherever the kernel runs."""
    paths: dict[str, Any] = {}
    for key in ("out", "records", "data", "weights"):
        value = python_value(parameters.get(key))
        if value is not None and (key != "weights" or is_weights_path(str(value))):
            paths[key] = str(Path(str(value)).expanduser().absolute())
    if "methods" in parameters:
        paths["methods"] = [
            str(Path(method).expanduser().absolute()) if ":" in method else method
            for method in read_value("methods", parameters["methods"], Methods)
        ]
    return parameters | paths


def _run_kernel(
    source: Path,
    output: Path,
    parameters: dict[str, Any],
    home: Path,
    variables: dict[str, str],
    must_stop: Callable[[], bool],
    prefix: str,
) -> BaseException | None:
    """Run the notebook to its end, and return its error if it had one."""
    kernels: list[AsyncKernelManager] = []

    class Kernel(AsyncKernelManager):
        """Starts this interpreter, whichever "python3" kernel the user has installed."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
            # A private socket file where its path can be short enough; TCP is open to other users.
            if os.name == "posix" and len(str(source.parent)) < LONGEST_SOCKET_FOLDER:
                self.transport, self.ip = "ipc", str(source.parent / "kernel")
            kernels.append(self)

        async def _async_pre_start_kernel(self, **options: Any) -> Any:
            options |= {"cwd": str(home), "env": os.environ | variables}
            options["extra_arguments"] = [*options.get("extra_arguments", []), _AT_START]
            return await super()._async_pre_start_kernel(**options)

        async def _async_interrupt_kernel(self) -> None:
            # Shutting down interrupts first, and a kernel that has just finished may log an error.
            if not self.shutting_down:
                await super()._async_interrupt_kernel()

    status = Path(variables[STATUS_VARIABLE])
    # In a thread, papermill leaves the signals to us.
    with ThreadPoolExecutor(1) as pool, status.open("w+", encoding="utf-8") as lines:
        job = pool.submit(
            papermill.execute_notebook,
            _without_template(source),
            _without_template(output),
            parameters,
            progress_bar=False,
            kernel_manager_class=Kernel,
            start_timeout=300,
        )
        terminal = _Terminal(lines, prefix)
        while not wait([job], timeout=0.25).done:
            terminal.update()
            # Keep interrupting, because a kernel ignores it between two cells.
            if must_stop() and kernels and kernels[0].has_kernel:
                run_sync(kernels[0].interrupt_kernel)()
                wait([job], timeout=2)
        terminal.update(last=True)
    return job.exception()


def _without_template(path: Path) -> str:
    """papermill reads braces in a path as a template."""
    return str(path).replace("{", "{{").replace("}", "}}")


class _Terminal:
    """Shows a kernel's notices, and its bar: live in a terminal, and now and then in a log."""

    def __init__(self, lines: TextIO, prefix: str) -> None:
        self.lines, self.prefix, self.live = lines, prefix, sys.stderr.isatty()
        self.logged, self.last_notice = time.monotonic(), ""

    def update(self, last: bool = False) -> None:
        for line in self.lines.read().splitlines():
            bar = self.prefix + line.removeprefix(BAR)
            if line.startswith(NOTICE):
                # Notebooks that share results wait for each other in turn, many times over.
                if line != self.last_notice:
                    say(self.prefix + line.removeprefix(NOTICE))
                self.last_notice = line
            elif self.live:
                say(bar[: shutil.get_terminal_size().columns - 1], end="")
            elif time.monotonic() - self.logged > SECONDS_BETWEEN_LOG_LINES:
                say(bar)
                self.logged = time.monotonic()
        if last:
            say("", end="")


def say(text: str, end: str = "\n") -> None:
    """Print a line over any progress bar, in one write, since several threads print."""
    if os.environ.get("RANK", "0") == "0":
        erase = "\r\033[K" if sys.stderr.isatty() else ""
        print(erase + text + end, end="", file=sys.stderr, flush=True)
