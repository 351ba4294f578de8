"""Have papermill execute one notebook, in a kernel of this interpreter."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from reit_study.command.notebooks import read_notebook
from reit_study.resources import PAPER_NOTEBOOKS
from reit_study.settings.fields import Methods, is_weights_path
from reit_study.settings.run import NOTEBOOK_VARIABLE
from reit_support.progress import PREFIX_VARIABLE
from reit_support.settings import python_value, read_value
from reit_support.stopping import OutOfTime, stop_requests

LONGEST_SOCKET_FOLDER = 90  # characters; the system's limit on the whole path is about 104
_KERNEL_ARGUMENTS = (
    "--IPKernelApp.exec_lines=import reit_study.command as _g; _g.collect_rarely()",
    "--IPKernelApp.capture_fd_output=False",  # so that bars and notices reach the terminal alone
)


@dataclass
class Launch:
    """What a notebook's kernel shares with the rest of its run."""

    variables: dict[str, str] = field(default_factory=dict)  # of its environment
    stop: threading.Event = field(default_factory=threading.Event)
    in_company: bool = False  # other notebooks run at the same time, so its lines carry its name


def execute(
    path: Path,
    parameters: dict[str, Any],
    save: Callable[[str], Path] | None,
    launch: Launch | None = None,
) -> None:
    """Run the notebook, and hand its text to `save`, as far as it got. That returns the file."""
    name, launch = path.stem, launch or Launch()
    # A user's notebook runs in its own folder, as in Jupyter. Ours read no files beside them.
    home = Path.cwd() if path.parent == PAPER_NOTEBOOKS else path.parent.absolute()
    # Modules in the caller's folder stay importable too.
    imports = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), "."]
    variables = launch.variables | {
        PREFIX_VARIABLE: f"  {name}: " if launch.in_company else "  ",
        NOTEBOOK_VARIABLE: name,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in imports),
        "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # or ipykernel 6.17's debugger warns at length
    }
    # It would warn of each setting that the notebook's first cell does not name.
    logging.getLogger("papermill").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        stop_requests() as signalled,
        ThreadPoolExecutor(1) as pool,  # in a thread, papermill leaves the signals to us
    ):
        kernel = _Kernel(folder, cwd=str(home), env=os.environ | variables)
        executed = Path(folder, "executed.ipynb")
        nbformat.write(read_notebook(path), executed)
        job = pool.submit(kernel.run, executed, _with_absolute_paths(parameters))
        while not wait([job], timeout=0.25).done:
            # Keep interrupting, because a kernel ignores it between two cells.
            if (signalled.is_set() or launch.stop.is_set()) and kernel.has_begun:
                with suppress(RuntimeError):  # it has just ended
                    run_sync(kernel.interrupt_kernel)()
                wait([job], timeout=2)
        kept = save and save(executed.read_text("utf-8"))
    if signalled.is_set() or launch.stop.is_set():
        raise KeyboardInterrupt(f"Stopped in {name}. Run the same command again to resume.")
    if isinstance(error := job.exception(), papermill.PapermillExecutionError):
        if error.ename == OutOfTime.__name__:
            raise OutOfTime
        cause = f"{error.evalue or error.ename}\nIn {name}, code cell {error.exec_count}."
    else:
        cause = f"{type(error).__name__}: {error}\nIn {name}."
    if error is not None:
        raise ChildProcessError(f"{cause} Partial output: {kept}" if kept else cause)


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


class _Kernel(AsyncKernelManager):
    """This interpreter, whichever "python3" kernel the user has installed."""

    def __init__(self, sockets: str, **process: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self.process, self.has_begun = process, False
        self.clients: list[Any] = []
        # A private socket file where its path can be short enough; TCP is open to other users.
        if os.name == "posix" and len(sockets) < LONGEST_SOCKET_FOLDER:
            self.transport, self.ip = "ipc", str(Path(sockets, "kernel"))

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """papermill's own `cwd` would move this whole process, and its other notebooks."""
        await super().start_kernel(**options | self.process)

    def client(self, **options: Any) -> Any:
        self.clients.append(super().client(**options))
        return self.clients[-1]

    def run(self, notebook: Path, parameters: dict[str, Any]) -> None:
        """Execute the notebook in place."""
        try:
            papermill.execute_notebook(
                notebook,
                notebook,
                parameters,
                progress_bar=False,
                request_save_on_cell_execute=False,
                start_timeout=300,
                km=self,
                extra_arguments=list(_KERNEL_ARGUMENTS),
                on_cell_execute=lambda **_: setattr(self, "has_begun", True),
            )
        finally:
            # `shutdown_kernel` would interrupt first, at which an idle kernel may log an error.
            if self.has_kernel:
                run_sync(self.request_shutdown)()
                run_sync(self.finish_shutdown)()
                run_sync(self.cleanup_resources)()
            for client in self.clients:
                client.stop_channels()
