import time


def until(read, holds=bool, timeout_s=90):
    """The first value of `read` for which `holds` is true."""
    deadline = time.monotonic() + timeout_s
    while not holds(value := read()):
        assert time.monotonic() < deadline, f"it never came about; last: {repr(value)[-600:]}"
        time.sleep(0.05)
    return value
