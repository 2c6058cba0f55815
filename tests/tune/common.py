from concurrent.futures import Future


class Instant:
    """A compiler for kernels that need none."""

    slots = 2

    def submit(self, launch):
        future = Future()
        future.set_result(None)
        return future
