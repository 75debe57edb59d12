"""The library's exception."""


class UnsupportedError(NotImplementedError):
    """The requested implementation cannot run a valid call. The message names the limit."""

    __module__ = "jax_cudnn_ops"

    def __init__(self, limit: str = "", op: str | None = None) -> None:
        super().__init__(f'{op}: {limit}. Pass implementation="auto" or "xla".' if op else limit)
        self.limit = limit
