"""A subprocess that isolates one implementation from the others and from the benchmark driver."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

SERVER_SCRIPT = Path(__file__).with_name("worker_main.py")


class WorkerError(Exception):
    """A call in a worker raised an exception, crashed the process or timed out."""


class Worker:
    """A process that starts on first use, and restarts after a crash, a timeout or `close`.

    `import_directory` goes first on the process's `sys.path`, which selects a build of knnfast.
    `interpreter` is the Python executable of another environment, whose packages the process then uses. It
    can be another version of Python, which `multiprocessing` does not allow.
    """

    def __init__(self, import_directory: Path | None = None, interpreter: Path | None = None) -> None:
        arguments = [str(import_directory)] if import_directory else []
        arguments += [] if interpreter else sys.path
        self._command = [str(interpreter or sys.executable), "-P", str(SERVER_SCRIPT), *arguments]
        self._process: subprocess.Popen[bytes] | None = None

    def call[T](self, function: Callable[..., T], *arguments: object, timeout: float | None = None) -> T:
        """Return `function(*arguments)`, evaluated in the process, or raise WorkerError."""
        if self._process is None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.call(int)  # keeps the start-up time out of `timeout`
        process, request = self._process, pickle.dumps((function, arguments))
        with ThreadPoolExecutor(1) as executor:
            response = executor.submit(_send_request, process, request)
            try:
                has_timed_out = not wait([response], timeout).done
            finally:
                if not response.done():
                    process.kill()
        if has_timed_out or response.exception():
            self.close()
            cause = f"timed out after {timeout:.0f} s" if has_timed_out else None
            raise WorkerError(cause or f"exited with status {process.returncode}") from response.exception()
        output, error_message = response.result()
        if error_message:
            raise WorkerError(error_message)
        return output

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # closes the pipes, and waits for the exit
                pass
        self._process = None


def _send_request(process: subprocess.Popen[bytes], request: bytes) -> tuple[Any, str | None]:
    assert process.stdin is not None
    assert process.stdout is not None
    # The outer pickle delimits the request, so that the stream survives an import error in the inner one.
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)
