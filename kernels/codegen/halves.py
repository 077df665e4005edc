"""Conversions between float16 and float32, which LLVM calls on an x86 CPU that lacks F16C.

A C compiler's runtime has them, but Python need not have been linked with one.
"""

CONVERSIONS = """
define hidden float @__extendhfsf2(half %x) noinline nounwind {
  %short = bitcast half %x to i16
  %bits = zext i16 %short to i32
  %size = and i32 %bits, 32767
  %moved = shl i32 %size, 13
  %small = bitcast i32 %moved to float
  ; Times 2 ** 112 corrects the exponent's bias, also of a subnormal number.
  %scaled = fmul float %small, 0x46F0000000000000
  %finite = bitcast float %scaled to i32
  %other = or i32 %moved, 2139095040
  %is_finite = icmp ult i32 %size, 31744
  %positive = select i1 %is_finite, i32 %finite, i32 %other
  %top = and i32 %bits, 32768
  %sign = shl i32 %top, 16
  %all = or i32 %positive, %sign
  %result = bitcast i32 %all to float
  ret float %result
}

define hidden half @__truncsfhf2(float %x) noinline nounwind {
  %bits = bitcast float %x to i32
  %size = and i32 %bits, 2147483647
  ; A normal result: lower the bias by 112, and round the 13 bits that go to the nearest even.
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %lowered = add i32 %size, -939520001
  %rounded = add i32 %lowered, %odd
  %normal = lshr i32 %rounded, 13
  ; A subnormal one: adding 0.5 leaves it, rounded, in the lowest bits.
  %magnitude = bitcast i32 %size to float
  %sum = fadd float %magnitude, 0.5
  %sum_bits = bitcast float %sum to i32
  %subnormal = sub i32 %sum_bits, 1056964608
  %is_small = icmp ult i32 %size, 947912704
  %finite = select i1 %is_small, i32 %subnormal, i32 %normal
  %is_nan = icmp ugt i32 %size, 2139095040
  %other = select i1 %is_nan, i32 32256, i32 31744
  %is_large = icmp uge i32 %size, 1199570944
  %positive = select i1 %is_large, i32 %other, i32 %finite
  %top = lshr i32 %bits, 16
  %sign = and i32 %top, 32768
  %all = or i32 %positive, %sign
  %short = trunc i32 %all to i16
  %result = bitcast i16 %short to half
  ret half %result
}
"""
