"""torch-npu's launch queue, which has a launch's addresses but not its tensors.

A delayed launch runs as late as it can: when something waits for it or touches its
memory. Memory that was freed before then holds NaN.
"""

import ctypes
import os
from collections import deque

from tests.support.npu import DELAY_VARIABLE
from tests.support.npu.memory import library, variable

delayed = os.environ.get(DELAY_VARIABLE) == "1"

_queue = deque()
_error = ctypes.create_string_buffer(1000)


def enqueue(launch, tensors):
    for tensor in tensors:
        library.await_memory(tensor.untyped_storage().data_ptr())
    _queue.append(launch)
    variable("launches_queued").value += 1


@ctypes.CFUNCTYPE(ctypes.c_void_p)
def _run_queue():
    try:
        while _queue:
            _queue.popleft()()
    except Exception as error:  # noqa: BLE001 - the device raises it, as the real one does
        _queue.clear()
        _error.value = repr(error).encode()[:999]
        return ctypes.addressof(_error)
    finally:
        variable("launches_run").value = variable("launches_queued").value


variable("run_queue").value = ctypes.cast(_run_queue, ctypes.c_void_p).value
