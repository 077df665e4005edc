"""The CPU and the system that kernels are made for."""

from dataclasses import dataclass

_BY_VECTOR_BYTES = {
    "pmadd": {16: "ssse3", 32: "avx2", 64: "avx512bw"},
    "vnni": {16: "avxvnni", 32: "avxvnni", 64: "avx512vnni"},
}
"""Integer instructions, with the feature that has them for each size of register."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, features: str) -> bool:
        """Whether it has all of some features: LLVM's, or those of `_BY_VECTOR_BYTES`."""
        names = (
            _BY_VECTOR_BYTES[n][self.vector_bytes] if n in _BY_VECTOR_BYTES else n
            for n in features.split()
        )
        return all(f"+{name}" in self.features.split(",") for name in names)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_apple(self) -> bool:
        return "-apple" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_width(self) -> int:
        """How many elements a loop takes at once: a register of float32."""
        return self.vector_bytes // 4

    @property
    def converts_halves(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of matmul accumulators that fit in registers with their operands."""
        if self.is_arm:
            return 6, 4
        return (8, 3) if self.has("avx512f") else (6, 2)

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16
