import subprocess
import sys

LOGS_TWO_FAULTS = """
from grpc._cython import cygrpc
from service.telemetry.logs import configure_logging
configure_logging("text", "info")
for error in (cygrpc.ExecuteBatchError("the caller left"), ValueError("a real fault")):
    cygrpc._LOGGER.error("in a handler", exc_info=error)
"""


def test_a_caller_that_leaves_as_its_status_is_sent_is_no_fault_in_the_log():
    log = subprocess.run([sys.executable, "-c", LOGS_TWO_FAULTS], capture_output=True, text=True, check=True).stderr
    assert ("the caller left" in log, "a real fault" in log) == (False, True)


def test_a_name_from_a_models_files_cannot_start_a_line_or_drive_a_terminal():
    program = (
        "import logging; from service.telemetry.logs import configure_logging; configure_logging('text', 'info');"
        r"logging.getLogger('stopline').error('no %s', 'é\x1b[2J\nready.gguf')"
    )
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert log.endswith(" ERROR no é\\x1b[2J\\nready.gguf\n")
