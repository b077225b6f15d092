// The float32 logarithm. tests/native/check_log.cc measures its error on every input.
#pragma once

#include "vector.h"

namespace opferry::kernels {
namespace {

// log 2 in two parts, the first so short that its product with any exponent is exact.
constexpr float kLog2High = 0x1.62e400p-1f, kLog2Low = 0x1.7f7d1cp-20f;

template <size_t N>
OPFERRY_INLINE void log_vectors(const float* x, float* y);

#if defined(__AVX512F__)

// With x = 2^e m and m in [1, 2), log x = e log 2 - log c + log(1 + r), where r = m c - 1. The top
// five bits of m pick a c that is near 1 / m, and so short that r is exact.
struct LogTable {
  float c[32] = {}, high[32] = {}, low[32] = {};  // high + low is -log c.

  constexpr LogTable() {
    for (int i = 0; i < 32; ++i) {
      // The ends are 1 and 1/2, so that nothing is left to cancel when x is near 1.
      c[i] = i == 0 ? 1 : i == 31 ? 0.5f : int(64 / (1 + (i + 0.5) / 32) + 0.5) / 64.0f;
      const double z = (1.0 - c[i]) / (1.0 + c[i]);
      double log = 0, power = z;
      for (int k = 1; k < 40; k += 2, power *= z * z) log += 2 * power / k;
      high[i] = int(log * 0x1p16 + 0.5) / 0x1p16f;
      low[i] = float(log - high[i]);
    }
  }
};

constexpr LogTable kLogTable;
static_assert(kLogTable.high[31] == kLog2High && kLogTable.low[31] == kLog2Low);

// The processor splits zeros, subnormals, negatives and infinities so that they need no branch.
template <size_t N>
OPFERRY_INLINE void log_vectors(const float* x, float* y) {
  // log(1 + r) = r + r^2 P(r): a minimax fit, weighted by the result's last place.
  constexpr float kP[] = {-0x1.000024p-1f, 0x1.556610p-2f, -0x1.f622d8p-3f};
  const auto pick = [](const float* table, __m512i index) -> Floats {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(table), index, _mm512_loadu_ps(table + 16));
  };
  // N vectors go in step, to hide the latency.
  Floats m[N], r[N], high[N], low[N], p[N], square[N];
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    m[k] = _mm512_maskz_getmant_ps(0xffff, _mm512_loadu_ps(x + 16 * k), _MM_MANT_NORM_1_2,
                                   _MM_MANTISSA_SIGN_ENUM(3));  // Only -0 is not NaN.
  }
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    const Floats e = _mm512_maskz_getexp_ps(0xffff, _mm512_loadu_ps(x + 16 * k));
    const auto index = __m512i(Bits(m[k]) >> 18);
    r[k] = multiply_add(m[k], pick(kLogTable.c, index), splat<Floats>(-1.0f));
    high[k] = multiply_add(e, splat<Floats>(kLog2High), pick(kLogTable.high, index));
    low[k] = multiply_add(e, splat<Floats>(kLog2Low), pick(kLogTable.low, index));
  }
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    square[k] = r[k] * r[k];
    p[k] = multiply_add(r[k], splat<Floats>(kP[2]), splat<Floats>(kP[1]));
  }
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    low[k] = multiply_add(multiply_add(p[k], r[k], splat<Floats>(kP[0])), square[k], low[k]);
  }
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) store(y + 16 * k, high[k] + (r[k] + low[k]));
}

#else

constexpr uint32_t kSmallestNormal = 0x00800000, kInfinity = 0x7f800000, kSign = 0x80000000;

// log(x * 2^scale) for x positive, normal and finite. N vectors go in step, to hide the latency.
//
// With x = 2^e (1 + f) and |f| <= 1/3, log x = e log 2 + f + f^2 P(f). P is a minimax fit that is
// weighted by the result's last place; each coefficient was rounded before the next was fitted.
template <size_t N>
OPFERRY_INLINE void log_of_normal(const Bits* x, Ints scale, Floats* y) {
  constexpr uint32_t kTwoThirds = 0x3f2aaaab;
  constexpr float kP[] = {-0x1.000000p-1f, 0x1.55550ep-2f,  -0x1.fffed0p-3f,
                          0x1.99cd04p-3f,  -0x1.55a2f6p-3f, 0x1.1f07e8p-3f,
                          -0x1.f267a4p-4f, 0x1.1d822ap-3f,  -0x1.09c2e4p-3f};
  Floats e[N], f[N], p[N];
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    const Bits exponent = (x[k] - kTwoThirds) & 0xff800000;
    e[k] = __builtin_convertvector((Ints(exponent) >> 23) + scale, Floats);
    f[k] = Floats(x[k] - exponent) - 1.0f;
    p[k] = splat<Floats>(kP[8]);
  }
  OPFERRY_UNROLL
  for (int i = 7; i >= 0; --i) {
    OPFERRY_UNROLL
    for (size_t k = 0; k < N; ++k) p[k] = multiply_add(p[k], f[k], splat<Floats>(kP[i]));
  }
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    const Floats square = f[k] * f[k];
    if constexpr (kFused) {
      const auto log2 = splat<Floats>(kLog2High + kLog2Low);
      y[k] = multiply_add(e[k], log2, multiply_add(p[k], square, f[k]));
    } else {
      y[k] = (e[k] * kLog2Low + p[k] * square + f[k]) + e[k] * kLog2High;
    }
  }
}

__attribute__((noinline)) void log_of_any(const float* source, float* target, size_t vectors) {
  for (size_t i = 0; i < vectors * kLanes<float>; i += kLanes<float>) {
    const Bits x = load<Bits>(source + i);
    // The bits of a subnormal, read as an integer, are 2^149 times its value.
    const Ints subnormal = x < kSmallestNormal;
    const Bits scaled = subnormal ? Bits(__builtin_convertvector(Ints(x), Floats)) : x;
    Floats y;
    log_of_normal<1>(&scaled, subnormal & -149, &y);
    y = x == kInfinity ? Floats(x) : y;
    y = x > kInfinity ? splat<Floats>(__builtin_nanf("")) : y;
    store(target + i, (x & ~kSign) == 0 ? splat<Floats>(-__builtin_inff()) : y);
  }
}

template <size_t N>
OPFERRY_INLINE void log_vectors(const float* x, float* y) {
  // Moves the positive normal numbers to the bottom of the signed range, so that one comparison
  // finds all the others.
  constexpr uint32_t kOffset = kSign - kSmallestNormal;
  Bits bits[N];
  Ints highest{};
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) {
    bits[k] = load<Bits>(x + k * kLanes<float>);
    const Ints rank = Ints(bits[k] + kOffset);
    highest = k == 0 ? rank : highest > rank ? highest : rank;
  }
  if (__builtin_expect(any_greater(highest, int32_t(kInfinity - 1 + kOffset)), 0)) {
    return log_of_any(x, y, N);
  }
  Floats logs[N];
  log_of_normal<N>(bits, Ints{}, logs);
  OPFERRY_UNROLL
  for (size_t k = 0; k < N; ++k) store(y + k * kLanes<float>, logs[k]);
}

#endif

void log_floats(const float* x, float* y, size_t count) {
  constexpr size_t kStep = kLanes<float>;
  size_t i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) log_vectors<4>(x + i, y + i);
  for (; i < count; i += kStep) {
    const size_t bytes = (count - i < kStep ? count - i : kStep) * sizeof(float);
    float tail[kStep] = {};
    std::memcpy(tail, x + i, bytes);
    log_vectors<1>(tail, tail);
    std::memcpy(y + i, tail, bytes);
  }
}

}  // namespace
}  // namespace opferry::kernels
