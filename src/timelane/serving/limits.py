"""What a server takes on."""

from dataclasses import dataclass, fields

from .. import InputError

MIB = 1 << 20
DEFAULT_JSON_BYTES = 16 * MIB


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
    max_json_bytes: int = DEFAULT_JSON_BYTES
    """The JSON in a body, which takes far more time and memory to read than binary data."""
    timeout: float = 300
    """Seconds for one request, from its headers to the end of its response."""
    body_timeout: float = 30
    """Seconds that a client may take for its headers, or pause for in a body or a response."""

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
    def max_unsent_bytes(self) -> int:
        """The large responses that are being written, or wait for their clients to read them."""
        return 2 * self.max_buffered_bytes

    @property
    def max_values(self) -> int:
        """What becomes a Python object: JSON's values but for tensor data, or strings, or maps."""
        return max(self.max_json_bytes, DEFAULT_JSON_BYTES) // 48

    @property
    def max_string_bytes(self) -> int:
        """One string in a request, which is decoded and copied in single calls."""
        return max(self.max_json_bytes, DEFAULT_JSON_BYTES) // 4

    @property
    def max_json_elements(self) -> int:
        """Elements of tensors in one response that are written as JSON."""
        return self.max_json_bytes // 4
