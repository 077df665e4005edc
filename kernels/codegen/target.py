"""The CPU and the system that kernels are made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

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
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def vector_width(self) -> int:
        """How many elements a loop takes at once: a register of float32."""
        return self.vector_bytes // 4

    @property
    def converts_halves(self) -> bool:
        return not self.is_x86 or self._has("f16c")

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of matmul accumulators that fit in registers with their operands."""
        if self.is_arm:
            return 6, 4
        return (8, 3) if self._has("avx512f") else (6, 2)

    @property
    def pair_product(self) -> str | None:
        """The intrinsic, if any, that multiplies a register of int16 and adds neighbours."""
        feature, name = {
            64: ("avx512bw", "avx512.pmaddw.d.512"),
            32: ("avx2", "avx2.pmadd.wd"),
            16: ("sse2", "sse2.pmadd.wd"),
        }[self.vector_bytes]
        return f"llvm.x86.{name}" if self._has(feature) else None

    @property
    def byte_pair_product(self) -> str | None:
        """The same for uint8 by int8. Its sums are int16, and saturate."""
        feature, name = {
            64: ("avx512bw", "avx512.pmaddubs.w.512"),
            32: ("avx2", "avx2.pmadd.ub.sw"),
            16: ("ssse3", "ssse3.pmadd.ub.sw.128"),
        }[self.vector_bytes]
        return f"llvm.x86.{name}" if self._has(feature) else None

    @property
    def quad_product(self) -> str | None:
        """The intrinsic, if any, that adds products of four uint8 and four int8 to each int32."""
        usable = self._has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")
        return f"llvm.x86.avx512.vpdpbusd.{8 * self.vector_bytes}" if usable else None

    @property
    def has_amx(self) -> bool:
        """Intel's products of whole tiles of bytes."""
        return self._has("amx-int8") and self._has("avx512vnni")

    @property
    def has_sdot(self) -> bool:
        """Arm's form of `quad_product`, in which both operands are signed."""
        return self._has("dotprod")

    @property
    def has_i8mm(self) -> bool:
        """Arm's products of a 2 by 8 and an 8 by 2 matrix of bytes."""
        return self._has("i8mm")

    @property
    def sums_bytes_exactly(self) -> bool:
        """Whether products of bytes go straight into 32 bits, and not by way of 16."""
        return self.quad_product is not None or self.has_sdot
