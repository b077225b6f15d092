// Operations on rows and blocks. Those on one large matrix take SIMD along its rows.
#pragma once

#include "matrix.h"

namespace opferry::kernels {
namespace {

constexpr size_t kStep = kLanes<double>;

OPFERRY_INLINE Lanes dot(const Lanes* x, const Lanes* y, size_t count) {
  Lanes sum = 0.0;
  for (size_t i = 0; i < count; ++i) sum = sum + x[i] * y[i];
  return sum;
}

template <class T>
OPFERRY_INLINE double dot(const T* x, const double* y, size_t count) {
  Doubles sums[4] = {};
  size_t i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    OPFERRY_UNROLL
    for (size_t k = 0; k < 4; ++k) {
      const size_t at = i + k * kStep;
      sums[k] = multiply_add(load_doubles(x + at), load_doubles(y + at), sums[k]);
    }
  }
  for (; i + kStep <= count; i += kStep) {
    sums[0] = multiply_add(load_doubles(x + i), load_doubles(y + i), sums[0]);
  }
  double rest = 0;
  for (; i < count; ++i) rest += x[i] * y[i];
  return add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

// y -= factor * x
template <class N>
OPFERRY_INLINE void subtract_multiple(N* y, const N factor, const N* x, size_t count) {
  size_t i = 0;
  if constexpr (kIsLarge<N>) {
    _Pragma("GCC unroll 2") for (; i + kStep <= count; i += kStep) {
      store(y + i, minus_product(load_doubles(y + i), splat<Doubles>(factor), load_doubles(x + i)));
    }
  }
  for (; i < count; ++i) y[i] = minus_product(y[i], factor, x[i]);
}

template <class N>
OPFERRY_INLINE void multiply(N* x, const N factor, size_t count) {
  size_t i = 0;
  if constexpr (kIsLarge<N>) {
    for (; i + kStep <= count; i += kStep) store(x + i, load_doubles(x + i) * factor);
  }
  for (; i < count; ++i) x[i] = x[i] * factor;
}

template <class N>
OPFERRY_INLINE void divide(N* x, const N divisor, size_t count) {
  const N reciprocal = 1.0 / divisor, size = magnitude(divisor);
  const Flag<N> ordinary = size > 0x1p-1000 && size < 0x1p1000;
  if (!any(!ordinary)) return multiply(x, reciprocal, count);
  for (size_t i = 0; i < count; ++i) x[i] = choose(ordinary, x[i] * reciprocal, x[i] / divisor);
}

// The largest magnitude, or NaN if any entry is not finite.
template <class N>
OPFERRY_INLINE N largest(const Matrix<N>& a) {
  Lanes wide_peak = 0.0, wide_zero = 0.0;
  N peak = 0.0, zero = 0.0;
  for (size_t i = 0; i < a.rows; ++i) {
    size_t j = 0;
    if constexpr (kIsLarge<N>) {
      for (; j + 2 * kStep <= a.columns; j += 2 * kStep) {
        const Lanes x(load_doubles(a[i] + j), load_doubles(a[i] + j + kStep));
        wide_peak = larger(magnitude(x), wide_peak);
        wide_zero = wide_zero + x * 0.0;
      }
    }
    for (; j < a.columns; ++j) {
      peak = larger(magnitude(a[i][j]), peak);
      zero = zero + a[i][j] * 0.0;
    }
  }
  if constexpr (kIsLarge<N>) {
    const Lanes wide = wide_peak + wide_zero;
    for (size_t k = 0; k < kWidth<Lanes>; ++k) peak = larger(lane(wide, k), peak);
    zero += add_lanes(wide_zero.low + wide_zero.high);
  }
  return peak + zero;
}

template <class N>
struct Scaling {
  N scale;
  Flag<N> invalid;
};

// Brings the largest entry near 1, so that no square overflows. A matrix that is not finite
// becomes zero, so that every iteration on it ends.
template <class N>
Scaling<N> normalise(const Matrix<N>& a) {
  const N peak = largest(a), scale = scale_of(peak), factor = 1.0 / scale;
  const Flag<N> invalid = !(peak == peak);
  for (size_t i = 0; i < a.rows; ++i) {
    multiply(a[i], factor, a.columns);
    for (size_t j = 0; any(invalid) && j < a.columns; ++j) a[i][j] = choose(invalid, 0.0, a[i][j]);
  }
  return {scale, invalid};
}

// The part of subtract_product that fits in the registers.
template <class V, size_t Rows, size_t Count>
OPFERRY_INLINE void subtract_tile(const Matrix<double>& c, const Matrix<double>& a,
                                  const Matrix<double>& b, size_t row, size_t column) {
  V sums[Rows][Count];
  OPFERRY_UNROLL
  for (size_t i = 0; i < Rows; ++i) {
    OPFERRY_UNROLL
    for (size_t j = 0; j < Count; ++j) sums[i][j] = load<V>(c[row + i] + column + j * kWidth<V>);
  }
  const double *left = a[row], *right = b.data + column;
  for (const double* end = left + a.columns; left != end; ++left, right += b.stride) {
    OPFERRY_UNROLL
    for (size_t i = 0; i < Rows; ++i) {
      const V factor = splat<V>(left[i * a.stride]);
      OPFERRY_UNROLL
      for (size_t j = 0; j < Count; ++j) {
        sums[i][j] = minus_product(sums[i][j], factor, load<V>(right + j * kWidth<V>));
      }
    }
  }
  OPFERRY_UNROLL
  for (size_t i = 0; i < Rows; ++i) {
    OPFERRY_UNROLL
    for (size_t j = 0; j < Count; ++j) store(c[row + i] + column + j * kWidth<V>, sums[i][j]);
  }
}

template <class V, size_t Count>
size_t subtract_strips(const Matrix<double> c, const Matrix<double> a, const Matrix<double> b,
                       size_t column) {
  for (; column + Count * kWidth<V> <= c.columns; column += Count * kWidth<V>) {
    size_t row = 0;
    for (; row + 4 <= c.rows; row += 4) subtract_tile<V, 4, Count>(c, a, b, row, column);
    for (; row < c.rows; ++row) subtract_tile<V, 1, Count>(c, a, b, row, column);
  }
  return column;
}

// c -= a b. Every entry takes its terms one by one and in order, however the caller cuts up the
// product. So two equal rows stay equal, and elimination finds an exact zero between them.
template <class N>
OPFERRY_INLINE void subtract_product(const Matrix<N>& c, const Matrix<N>& a, const Matrix<N>& b) {
  if constexpr (kIsLarge<N>) {
    constexpr size_t kCached = 192;
    const auto part = [&](size_t rest) { return rest < kCached ? rest : kCached; };
    for (size_t k = 0; k < a.columns; k += kCached) {
      for (size_t i = 0; i < c.rows; i += kCached) {
        const size_t depth = part(a.columns - k), height = part(c.rows - i);
        const Matrix<N> target = c.block(i, 0, height, c.columns);
        const Matrix<N> left = a.block(i, k, height, depth), right = b.from(k, 0);
        size_t done = subtract_strips<Doubles, 3>(target, left, right, 0);
        done = subtract_strips<Doubles, 2>(target, left, right, done);
        done = subtract_strips<Doubles, 1>(target, left, right, done);
        subtract_strips<double, 1>(target, left, right, done);
      }
    }
  } else {
    for (size_t i = 0; i < c.rows; ++i) {
      for (size_t k = 0; k < a.columns; ++k) subtract_multiple(c[i], a[i][k], b[k], c.columns);
    }
  }
}

}  // namespace
}  // namespace opferry::kernels
