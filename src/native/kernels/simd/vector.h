// Vectors of the widest kind that the compiler's flags allow, on GCC's and Clang's extensions.
// Intrinsics fill in the few operations that those lack or compile badly.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define OPFERRY_INLINE inline __attribute__((always_inline))
#define OPFERRY_UNROLL _Pragma("GCC unroll 8")

namespace opferry::kernels {
namespace {

#if defined(__AVX512F__)
constexpr size_t kBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kBytes = 32;
#else
constexpr size_t kBytes = 16;
#endif

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFused = true;
#else
constexpr bool kFused = false;
#endif

template <class T, size_t Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, size_t Bytes = kBytes>
using Vector = typename VectorOf<T, Bytes>::type;
template <class T>
constexpr size_t kLanes = kBytes / sizeof(T);

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;

template <class V, class T>
OPFERRY_INLINE V load(const T* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class V, class T>
OPFERRY_INLINE void store(T* target, V vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Subtracting zero keeps the sign of -0.0, which adding it would not.
template <class V, class T>
OPFERRY_INLINE V splat(T value) {
  return value - V{};
}

// a * b + c, rounded once where kFused.
OPFERRY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

OPFERRY_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

OPFERRY_INLINE bool any_greater(Ints values, int32_t limit) {
#if defined(__AVX512F__)
  return _mm512_cmpgt_epi32_mask(__m512i(values), _mm512_set1_epi32(limit));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(values > limit));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(values > limit));
#else
  const auto halves = Vector<uint64_t>(values > limit);
  return halves[0] | halves[1];
#endif
}

OPFERRY_INLINE Doubles load_doubles(const double* source) { return load<Doubles>(source); }

OPFERRY_INLINE Doubles load_doubles(const float* source) {
#if defined(__AVX512F__)
  // The form without a mask trips -Wmaybe-uninitialized inside GCC 12's own header.
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(source));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(source));
#else
  return Doubles{source[0], source[1]};
#endif
}

template <class V>
OPFERRY_INLINE double add_lanes(V vector) {
  if constexpr (sizeof vector == 16) {
    return vector[0] + vector[1];
  } else {
    Vector<double, sizeof vector / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return add_lanes(halves[0] + halves[1]);
  }
}

}  // namespace
}  // namespace opferry::kernels
