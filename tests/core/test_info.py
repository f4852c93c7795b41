"""knnfast.info, and the KNNFAST_ISA environment variable."""

from support.processes import run_python

import knnfast

PRINT_INSTRUCTION_SET = "import knnfast; print(knnfast.info()['isa'])"


def test_info_has_the_documented_keys():
    assert set(knnfast.info()) == {"version", "isa", "threads", "openmp"}


def test_environment_variable_limits_the_instruction_set():
    assert run_python(PRINT_INSTRUCTION_SET, KNNFAST_ISA="portable").stdout == "portable\n"


def test_unknown_instruction_set_raises():
    process = run_python(PRINT_INSTRUCTION_SET, expected_exit_code=1, KNNFAST_ISA="sse")
    assert "KNNFAST_ISA must be one of" in process.stderr
