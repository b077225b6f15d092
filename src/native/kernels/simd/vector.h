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
#elif defined(__FMA__)
  return _mm_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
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

// The vector of element(0), element(1) and so on.
template <class Function>
OPFERRY_INLINE auto gather_doubles(const Function& element) {
  using T = decltype(element(0));
  using Narrow = Vector<T, kLanes<double> * sizeof(T)>;
  if constexpr (sizeof(Narrow) == 2 * sizeof(T)) {
    return Doubles{element(0), element(1)};
  } else {
    static_assert(sizeof(Narrow) == 4 * sizeof(T), "linear algebra has no AVX-512 build");
    const Narrow narrow{element(0), element(1), element(2), element(3)};
    return load_doubles(reinterpret_cast<const T*>(&narrow));
  }
}

// Exchanges lane i of vector k with lane k of vector i.
OPFERRY_INLINE void transpose(Doubles* v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Doubles a = _mm256_unpacklo_pd(v[0], v[1]), b = _mm256_unpackhi_pd(v[0], v[1]);
  const Doubles c = _mm256_unpacklo_pd(v[2], v[3]), d = _mm256_unpackhi_pd(v[2], v[3]);
  v[0] = _mm256_permute2f128_pd(a, c, 0x20), v[1] = _mm256_permute2f128_pd(b, d, 0x20);
  v[2] = _mm256_permute2f128_pd(a, c, 0x31), v[3] = _mm256_permute2f128_pd(b, d, 0x31);
#else
  for (size_t i = 0; i < kLanes<double>; ++i) {
    for (size_t k = 0; k < i; ++k) {
      const double other = v[i][k];
      v[i][k] = v[k][i], v[k][i] = other;
    }
  }
#endif
}

// One bit for each lane of a comparison's result.
template <class Mask>
OPFERRY_INLINE uint32_t lane_bits(Mask mask) {
  [[maybe_unused]] constexpr bool kWide = sizeof mask[0] == 8;
#if defined(__AVX2__)
  if constexpr (sizeof mask == 32) {
    return kWide ? _mm256_movemask_pd(__m256d(mask)) : _mm256_movemask_ps(__m256(mask));
  }
#endif
#if defined(__SSE2__)
  if constexpr (sizeof mask == 16) {
    return kWide ? _mm_movemask_pd(__m128d(mask)) : _mm_movemask_ps(__m128(mask));
  }
#endif
  uint32_t bits = 0;
  OPFERRY_UNROLL
  for (size_t k = 0; k < sizeof mask / sizeof mask[0]; ++k) bits |= uint32_t(mask[k] & (1 << k));
  return bits;
}

template <class V>
OPFERRY_INLINE V square_root(V x) {
  constexpr bool kWide = sizeof x[0] == 8;
#if defined(__AVX2__)
  return kWide ? V(_mm256_sqrt_pd(__m256d(x))) : V(_mm256_sqrt_ps(__m256(x)));
#elif defined(__SSE2__)
  return kWide ? V(_mm_sqrt_pd(__m128d(x))) : V(_mm_sqrt_ps(__m128(x)));
#else
  OPFERRY_UNROLL
  for (size_t k = 0; k < sizeof x / sizeof x[0]; ++k) {
    x[k] = kWide ? __builtin_sqrt(x[k]) : __builtin_sqrtf(float(x[k]));
  }
  return x;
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
