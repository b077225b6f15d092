// The algorithms are written once, for a number type N. With N = double they work on one large
// matrix. With N = Lanes they work on several small ones at once, and so may not branch on a value.
#pragma once

#include "../simd/vector.h"

namespace opferry::kernels {
namespace {

constexpr double kEpsilon = 0x1p-52, kNaN = __builtin_nan(""), kInfinite = __builtin_inf();

using Words = decltype(Doubles{} < Doubles{});

// Two vectors, so that one fills the time in which the other waits for a result.
struct Lanes {
  Doubles low, high;

  Lanes() = default;
  OPFERRY_INLINE Lanes(Doubles first, Doubles second) : low(first), high(second) {}
  OPFERRY_INLINE Lanes(double value) : low(splat<Doubles>(value)), high(low) {}
};

struct LaneFlags {
  Words low, high;
};

template <class N>
constexpr size_t kWidth = sizeof(N) / sizeof(double);
template <class N>
constexpr bool kIsLarge = kWidth<N> == 1;

#define OPFERRY_LANEWISE(Result, Operand, name, sign)                       \
  OPFERRY_INLINE Result operator name(const Operand& a, const Operand& b) { \
    return {a.low sign b.low, a.high sign b.high};                          \
  }
OPFERRY_LANEWISE(Lanes, Lanes, +, +)
OPFERRY_LANEWISE(Lanes, Lanes, -, -)
OPFERRY_LANEWISE(Lanes, Lanes, *, *)
OPFERRY_LANEWISE(Lanes, Lanes, /, /)
OPFERRY_LANEWISE(LaneFlags, Lanes, <, <)
OPFERRY_LANEWISE(LaneFlags, Lanes, >, >)
OPFERRY_LANEWISE(LaneFlags, Lanes, >=, >=)
OPFERRY_LANEWISE(LaneFlags, Lanes, ==, ==)
OPFERRY_LANEWISE(LaneFlags, LaneFlags, &&, &)
OPFERRY_LANEWISE(LaneFlags, LaneFlags, ||, |)
#undef OPFERRY_LANEWISE

OPFERRY_INLINE Lanes operator-(const Lanes& a) { return {-a.low, -a.high}; }
OPFERRY_INLINE LaneFlags operator!(const LaneFlags& a) { return {~a.low, ~a.high}; }

template <class N>
using Flag = decltype(N{} < N{});

OPFERRY_INLINE bool any(bool flag) { return flag; }
OPFERRY_INLINE bool any(const LaneFlags& flags) { return lane_bits(flags.low | flags.high); }

OPFERRY_INLINE double choose(bool flag, double yes, double no) { return flag ? yes : no; }
OPFERRY_INLINE Lanes choose(const LaneFlags& flags, const Lanes& yes, const Lanes& no) {
  const auto blend = [](Words mask, Doubles a, Doubles b) {
    return Doubles((mask & Words(a)) | (~mask & Words(b)));
  };
  return {blend(flags.low, yes.low, no.low), blend(flags.high, yes.high, no.high)};
}

OPFERRY_INLINE double lane(double x, size_t) { return x; }
OPFERRY_INLINE double lane(const Lanes& x, size_t i) {
  return load<double>(reinterpret_cast<const char*>(&x) + i * sizeof(double));
}

OPFERRY_INLINE double masked(double x, int64_t bits) {
  const int64_t kept = load<int64_t>(&x) & bits;
  return load<double>(&kept);
}
OPFERRY_INLINE Lanes masked(const Lanes& x, int64_t bits) {
  return {Doubles(Words(x.low) & bits), Doubles(Words(x.high) & bits)};
}

OPFERRY_INLINE double magnitude(double x) { return __builtin_fabs(x); }
OPFERRY_INLINE Lanes magnitude(const Lanes& x) { return masked(x, INT64_MAX); }

// `b` if either is NaN.
OPFERRY_INLINE double larger(double a, double b) { return a > b ? a : b; }
OPFERRY_INLINE Lanes larger(const Lanes& a, const Lanes& b) {
  return {a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}

OPFERRY_INLINE double root(double x) { return __builtin_sqrt(x); }
OPFERRY_INLINE Lanes root(const Lanes& x) { return {square_root(x.low), square_root(x.high)}; }

// -1 or 1, for a zero too.
OPFERRY_INLINE double sign_of(double x) { return __builtin_copysign(1.0, x); }
OPFERRY_INLINE Lanes sign_of(const Lanes& x) {
  const Lanes bit = masked(x, INT64_MIN);
  const auto one = Words(splat<Doubles>(1.0));
  return {Doubles(Words(bit.low) | one), Doubles(Words(bit.high) | one)};
}

// A power of two near `x`, which has a reciprocal. Scaling by it rounds nothing.
template <class N>
OPFERRY_INLINE N scale_of(const N& x) {
  return larger(masked(choose(x < 0x1p1022, x, 0x1p1022), int64_t(0x7ff) << 52), 0x1p-1022);
}

// c - a * b. Small matrices round twice, as the standard nodes do.
OPFERRY_INLINE Lanes minus_product(const Lanes& c, const Lanes& a, const Lanes& b) {
  return c - a * b;
}
OPFERRY_INLINE Doubles minus_product(Doubles c, Doubles a, Doubles b) {
  return multiply_add(-a, b, c);
}
OPFERRY_INLINE double minus_product(double c, double a, double b) {
  return kFused ? __builtin_fma(-a, b, c) : c - a * b;
}

}  // namespace
}  // namespace opferry::kernels
