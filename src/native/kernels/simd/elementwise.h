#pragma once

#include "vector.h"

namespace opferry::kernels {
namespace {

constexpr uint32_t kSmallestNormal = 0x00800000, kInfinity = 0x7f800000, kSign = 0x80000000;

// log(x * 2^scale) for x positive, normal and finite.
//
// With x = 2^e (1 + f) and |f| <= 1/3, log x = e log 2 + f + f^2 P(f). P is a minimax fit that is
// weighted by the result's last place; each coefficient was rounded before the next was fitted.
OPFERRY_INLINE Floats log_of_normal(Bits x, Ints scale) {
  constexpr uint32_t kTwoThirds = 0x3f2aaaab;
  constexpr float kP[] = {-0x1.000000p-1f, 0x1.55550ep-2f,  -0x1.fffed0p-3f,
                          0x1.99cd04p-3f,  -0x1.55a2f6p-3f, 0x1.1f07e8p-3f,
                          -0x1.f267a4p-4f, 0x1.1d822ap-3f,  -0x1.09c2e4p-3f};
  const auto c = [&](int i) { return splat<Floats>(kP[i]); };
  const Bits exponent = (x - kTwoThirds) & 0xff800000;
  const Floats f = Floats(x - exponent) - 1.0f;
  const Floats f2 = f * f;

  // Two chains shorten the latency. The last steps stay in sequence, where rounding counts.
  Floats even = multiply_add(c(8), f2, c(6)), odd = multiply_add(c(7), f2, c(5));
  even = multiply_add(even, f2, c(4));
  odd = multiply_add(odd, f2, c(3));
  even = multiply_add(even, f2, c(2));
  Floats p = multiply_add(multiply_add(odd, f, even), f, c(1));
  p = multiply_add(p, f, c(0));

  const Floats e = __builtin_convertvector((Ints(exponent) >> 23) + scale, Floats);
  if constexpr (kFused) {
    return multiply_add(e, splat<Floats>(0x1.62e430p-1f), multiply_add(p, f2, f));
  } else {
    // log 2 in two parts, the first so short that its product is exact.
    return (e * 0x1.7f7d1cp-20f + p * f2 + f) + e * 0x1.62e400p-1f;
  }
}

// Works on the bits, so that it is also right where the processor flushes subnormals to zero.
__attribute__((noinline)) Floats log_of_any(Bits x) {
  const Ints subnormal = x < kSmallestNormal;
  const Bits scaled = subnormal ? Bits(__builtin_convertvector(Ints(x), Floats)) : x;
  Floats y = log_of_normal(scaled, subnormal & -149);
  y = x == kInfinity ? Floats(x) : y;
  y = x > kInfinity ? splat<Floats>(__builtin_nanf("")) : y;
  return (x & ~kSign) == 0 ? splat<Floats>(-__builtin_inff()) : y;
}

void log_floats(const float* x, float* y, size_t count) {
  constexpr size_t kStep = kLanes<float>;
  // Moves the positive normal numbers to the bottom of the signed range: one comparison finds all
  // the others.
  const auto rank = [](Bits bits) { return Ints(bits + (kSign - kSmallestNormal)); };
  constexpr auto kLastNormal = int32_t(kInfinity - 1 + (kSign - kSmallestNormal));

  size_t i = 0;
  for (; i + 2 * kStep <= count; i += 2 * kStep) {
    const Bits a = load<Bits>(x + i), b = load<Bits>(x + i + kStep);
    if (__builtin_expect(any_greater(rank(a) > rank(b) ? rank(a) : rank(b), kLastNormal), 0)) {
      store(y + i, log_of_any(a));
      store(y + i + kStep, log_of_any(b));
    } else {
      store(y + i, log_of_normal(a, Ints{}));
      store(y + i + kStep, log_of_normal(b, Ints{}));
    }
  }
  for (; i < count; i += kStep) {
    const size_t bytes = (count - i < kStep ? count - i : kStep) * sizeof(float);
    Bits tail{};
    std::memcpy(&tail, x + i, bytes);
    const Floats result = log_of_any(tail);
    std::memcpy(y + i, &result, bytes);
  }
}

template <class T>
void leaky_relu(const T* x, T* y, size_t count, T alpha) {
  size_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    const auto value = load<Vector<T>>(x + i);
    store(y + i, value < 0 ? value * alpha : value);
  }
  for (; i < count; ++i) y[i] = x[i] < 0 ? x[i] * alpha : x[i];
}

}  // namespace
}  // namespace opferry::kernels
