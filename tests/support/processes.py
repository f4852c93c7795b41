"""Runs code in a new interpreter, for tests that depend on process state or that could hang or crash."""

import os
import subprocess
import sys
import textwrap

# The timeout only ends a hang. No test measures time.
TIMEOUT_SECONDS = 120


def run_python(*snippets, expected_exit_code=0, **variables):
    """Run the dedented `snippets` as one script, check its exit code, and return the `CompletedProcess`.

    The environment is that of this process without its OpenMP settings, plus `variables`.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "KMP_"))}
    process = subprocess.run(
        [sys.executable, "-"],
        input="\n".join(map(textwrap.dedent, snippets)),
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == expected_exit_code, process.stderr
    return process
