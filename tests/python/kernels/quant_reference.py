"""docs/quantizer-ops.md in NumPy and ml_dtypes."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

F32 = np.float32
E4M3 = ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Format:
    name: str
    family: str
    bits: int
    # What each code stands for.
    values: np.ndarray = field(compare=False, repr=False)
    # Rounds to the codes, where ml_dtypes has them.
    dtype: object = None

    @property
    def op(self):
        return "quantizer" if self.family in ("int", "uint") else "fp_quantizer"

    @property
    def levels(self):
        """The values that encoding can give, in rising order."""
        levels = np.unique(self.values[np.isfinite(self.values)])
        return levels[1:] if self.family == "int" else levels

    @property
    def largest(self):
        return self.values[np.isfinite(self.values)].max()

    def group_size(self, wanted):
        return {"mx": 32, "nv": 16}.get(self.family, wanted)

    def row_bytes(self, columns):
        return -(-columns * self.bits // 8)

    def __str__(self):
        return self.name


def float_values(exponent_bits, mantissa_bits, subnormals):
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    significand = np.where(subnormals & (exponent == 0), 2 * fraction, 1 + fraction)
    magnitudes = np.ldexp(significand, exponent - (2 ** (exponent_bits - 1) - 1))
    return np.concatenate([magnitudes, -magnitudes]).astype(F32)


def standard(name, family, dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return Format(name, family, bits, np.arange(2**bits, dtype=np.uint8).view(dtype).astype(F32), dtype)


ELEMENTS = {
    "fp8_e4m3": E4M3,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}
PLAIN = [standard(name, "plain", dtype) for name, dtype in ELEMENTS.items()]
PLAIN.append(Format("fp12_e4m7", "plain", 12, float_values(4, 7, subnormals=True)))
MX = [standard(f"mx{name}", "mx", dtype) for name, dtype in ELEMENTS.items()]
NVFP4 = standard("nvfp4", "nv", ml_dtypes.float4_e2m1fn)
SIGNED = [Format(f"int{b}", "int", b, np.r_[0 : 2 ** (b - 1), -(2 ** (b - 1)) : 0].astype(F32)) for b in (8, 4)]
UNSIGNED = [Format(f"uint{b}", "uint", b, np.arange(2**b, dtype=F32)) for b in (8, 4)]
DEEPSPEED = [
    Format(f"deepspeed_fp{1 + e + m}_e{e}m{m}", "deepspeed", 1 + e + m, float_values(e, m, subnormals=False))
    for e, m in [(4, 3), (5, 2), (3, 2), (2, 1), (4, 7)]
]
FLOATS = [*PLAIN, *MX, NVFP4]
FORMATS = [*FLOATS, *SIGNED, *UNSIGNED]
BY_NAME = {each.name: each for each in FORMATS + DEEPSPEED}


@dataclass
class Encoded:
    format: Format
    columns: int
    group_size: int
    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray | None = None
    tensor_scale: np.float32 | None = None

    def spread(self, per_group):
        return per_group[:, np.arange(self.columns) // self.group_size]

    def unpacked(self):
        bits = self.format.bits
        starts = np.arange(self.columns) * bits
        padded = np.pad(self.codes, [(0, 0), (0, 1)]).astype(np.int32)
        return ((padded[:, starts // 8] | padded[:, starts // 8 + 1] << 8) >> starts % 8) & (2**bits - 1)

    @np.errstate(all="ignore")
    def group_scales(self):
        if self.format.family == "mx":
            return self.scales.view(ml_dtypes.float8_e8m0fnu).astype(F32)
        if self.format.family == "nv":
            return self.scales.view(E4M3).astype(F32) * self.tensor_scale
        return self.scales

    @np.errstate(all="ignore")
    def quotients(self, x):
        """`x` in units of its scale, before rounding."""
        scales = self.spread(self.group_scales())
        shifted = x
        if self.offsets is not None:
            shifted = x - self.spread(self.offsets)
            # Half of a distance that overflows is still a float.
            wide = np.isinf(shifted)
            shifted = np.where(wide, x / 2 - self.spread(self.offsets) / 2, shifted)
            scales = np.where(wide, scales / 2, scales)
        quotients = np.where(scales == 0, np.copysign(F32(0), shifted), shifted / scales)
        return np.clip(np.where(np.isnan(scales), F32(0), quotients), -self.format.largest, self.format.largest)

    @np.errstate(all="ignore")
    def decode(self):
        values, scales = self.format.values[self.unpacked()], self.spread(self.group_scales())
        return values * scales if self.offsets is None else fused(values, scales, self.spread(self.offsets))


def fused(a, b, c):
    """a * b + c, rounded once: the float64 sum is rounded to odd, so the step to float32 cannot round twice."""
    product, c = a * b.astype(np.float64), c.astype(np.float64)
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    nudge = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(F32)


def pack(codes, bits):
    rows, columns = codes.shape
    stream = np.unpackbits(codes.astype("<u2", order="C").view(np.uint8), axis=1, bitorder="little")
    stream = stream.reshape(rows, columns, 16)[:, :, :bits].reshape(rows, columns * bits)
    return np.packbits(stream, axis=1, bitorder="little")


def nearest_codes(fmt, quotients):
    if fmt.dtype:
        return quotients.astype(fmt.dtype).view(np.uint8)
    if fmt.op == "quantizer":
        return np.rint(quotients).astype(np.int32) % 2**fmt.bits
    magnitudes = fmt.values[: 2 ** (fmt.bits - 1)]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(quotients), side) for side in ("left", "right"))
    # DeepSpeed's ties go away from zero.
    codes = up if fmt.family == "deepspeed" else np.where(down % 2 == 0, down, up)
    return codes + np.signbit(quotients) * len(magnitudes)


def tensor_scale_of(x):
    return np.abs(x[np.isfinite(x)]).max(initial=F32(0)) / F32(448 * 6)


def mx_scales(fmt, peak, round_up):
    exponents = np.where(peak == 0, -127, np.frexp(peak)[1] - np.frexp(fmt.largest)[1]).clip(-127, None)
    return (exponents + 127 + round_up * (peak > np.ldexp(np.float64(fmt.largest), exponents))).astype(np.uint8)


def nvfp4_scales(peak, tensor_scale, round_up):
    wanted = np.where(tensor_scale == 0, F32(0), np.minimum(peak / F32(6) / tensor_scale, F32(448)))
    nearest = wanted.astype(E4M3)
    return nearest.view(np.uint8) + (round_up & (nearest.astype(F32) < wanted))


def float_scales(fmt, low, high):
    scales = np.where(np.isinf(high - low), high / fmt.largest - low / fmt.largest, (high - low) / fmt.largest)
    return np.where(np.isinf(fused(fmt.largest, scales, low)), np.nextafter(scales, F32(0)), scales)


@np.errstate(all="ignore")
def encode(fmt, x, group_size, tensor_scale=None, round_scales_up=False):
    """`x` is a float32 matrix."""
    starts = np.arange(0, x.shape[1], group_size)
    low, high = np.minimum.reduceat(x, starts, axis=1), np.maximum.reduceat(x, starts, axis=1)
    peak = np.maximum(np.abs(low), np.abs(high))
    clean, offsets = np.isfinite(peak), None
    if fmt.family == "mx":
        scales = np.where(clean, mx_scales(fmt, peak, round_scales_up), np.uint8(0xFF))
    elif fmt.family == "nv":
        scales = np.where(clean, nvfp4_scales(peak, tensor_scale, round_scales_up), np.uint8(0x7F))
    elif fmt.family == "uint":
        offsets = np.where(clean, low, F32(0))
        scales = np.where(clean, float_scales(fmt, low, high), F32("nan"))
    else:
        scales = np.where(clean, float_scales(fmt, np.zeros_like(peak), peak), F32("nan"))
    encoded = Encoded(fmt, x.shape[1], group_size, None, scales, offsets, tensor_scale)
    encoded.codes = pack(nearest_codes(fmt, encoded.quotients(x)), fmt.bits)
    return encoded
