"""What a server takes on."""

from dataclasses import dataclass, fields

from ...errors import InputError

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each is checked before the memory that it guards is taken."""

    max_requests: int = 256
    """Requests under way for one model."""
    max_streams: int = 64
    """Texts that one model is generating. Each holds a cache."""
    max_batch: int = 2048
    """Texts or documents in one request."""
    max_tokens: int = 4096
    """Tokens generated for one text."""
    max_body_bytes: int = 64 * MIB
    """One request's body, once decompressed."""
    max_json_bytes: int = 16 * MIB
    """The JSON in a body, which takes far more time and memory to read than binary data."""
    timeout: float = 300
    """Seconds for one request, from its headers to the end of its response."""
    body_timeout: float = 30
    """Seconds that a client may pause for while it sends a body."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (isinstance(value, int | float) and value > 0):
                raise InputError(f"{field.name} must be more than 0, but is {value!r}")

    @property
    def max_buffered_bytes(self) -> int:
        """The bodies of all requests that are under way, and also the outputs of any one."""
        return 8 * self.max_body_bytes

    @property
    def max_json_elements(self) -> int:
        """Elements of tensors in one response that are written as JSON."""
        return self.max_json_bytes // 4
