"""The library's exception."""


class UnsupportedError(NotImplementedError):
    """The requested implementation cannot run a valid call. The message names the limit."""

    __module__ = "jax_cudnn_ops"
