"""The errors that Sidegate reports to its users."""


class SidegateError(Exception):
    """A failure whose message names the cause. `code` and `status` are its HTTP form."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None, status: int | None = None):
        super().__init__(message)
        self.code = code or self.code
        self.status = status or self.status


class InvalidInput(SidegateError):
    """A request, option or file that cannot be used as given."""

    status = 400
    code = "invalid_request"


class TooLong(InvalidInput):
    """Text past a limit of a model, a gate or the KV cache."""

    code = "too_long"


class GateMismatch(SidegateError):
    """No gate fits the models or the request."""

    status = 409
    code = "gate_mismatch"


class Overloaded(SidegateError):
    """The queue is full; the same request may succeed later."""

    status = 429
    code = "overloaded"

    def __init__(self, message: str = "The queue is full; try again shortly."):
        super().__init__(message)


class Unavailable(SidegateError):
    """The service is starting, stopping or out of reach."""

    status = 503
    code = "unavailable"


class OutOfMemory(SidegateError):
    """The device's or the host's memory ran out."""

    status = 503
    code = "out_of_memory"

    @staticmethod
    def caused(error: BaseException | None) -> bool:
        """torch's CPU allocator raises a plain RuntimeError."""
        allocator = "can't allocate memory" in str(error) or "out of memory" in str(error)
        return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and allocator)
