// Substitution, LU and Cholesky. A large matrix is halved until nearly all the work is in products.
#pragma once

#include "products.h"

namespace opferry::kernels {
namespace {

constexpr size_t kPanel = 4;  // The height of a tile of subtract_product.

// The first of two parts of `size`, in whole tiles where it can be.
OPFERRY_INLINE size_t first_half(size_t size) {
  const size_t tile = size > 6 * kPanel ? 3 * kPanel : kPanel;
  return (size / 2 + tile - 1) / tile * tile;
}

// A pivot below this share of what was subtracted from it is a rounded zero.
OPFERRY_INLINE double noise_level(const MatrixJob& job) {
  return job.is_double ? kEpsilon : 0x1p-43;
}

// Replaces b with the solution of t x = b, reading one triangle of t.
template <class N>
void substitute(const Matrix<N> t, const Matrix<N> b, bool upper, bool unit) {
  const size_t n = t.rows, width = b.columns;
  if (kIsLarge<N> && n > kPanel) {
    const size_t half = first_half(n), rest = n - half;
    const size_t early = upper ? half : 0, late = upper ? 0 : half;
    const size_t known = upper ? rest : half, unknown = n - known;
    const Matrix<N> solved = b.block(early, 0, known, width),
                    open = b.block(late, 0, unknown, width);
    substitute(t.block(early, early, known, known), solved, upper, unit);
    subtract_product(open, t.block(late, early, unknown, known), solved);
    return substitute(t.block(late, late, unknown, unknown), open, upper, unit);
  }
  for (size_t step = 0; step < n; ++step) {
    const size_t i = upper ? n - 1 - step : step, first = upper ? i + 1 : 0;
    for (size_t k = first; k < first + step; ++k) subtract_multiple(b[i], t[i][k], b[k], width);
    if (!unit) divide(b[i], t[i][i], width);
  }
}

// The same for one vector, which is too little work to pay for a copy of t.
template <class T>
void substitute_vector(const T* t, size_t n, double* x, bool upper, bool unit) {
  for (size_t step = 0; step < n; ++step) {
    const size_t i = upper ? n - 1 - step : step, first = upper ? i + 1 : 0;
    // The newest unknowns go last, so that the long sum need not wait for them.
    const size_t recent = step < kStep ? step : kStep, old = first + (upper ? recent : 0);
    const T* row = t + i * n;
    double value = x[i] - dot(row + old, x + old, step - recent);
    for (size_t back = recent; back > 0; --back) {
      const size_t k = upper ? i + back : i - back;
      value = minus_product(value, double(row[k]), x[k]);
    }
    x[i] = unit ? value : value / row[i];
  }
}

// Eliminates below the diagonal in columns [first, last), with partial pivoting, and updates the
// columns up to `end`. Whole rows are exchanged. Each exchange negates `sign`.
template <class N>
void eliminate(const Matrix<N> a, size_t first, size_t last, size_t end, N& sign) {
  if (kIsLarge<N> && (last - first > kPanel || end > last)) {
    const size_t middle = end > last ? last : first + first_half(last - first);
    const size_t done = middle - first, below = a.rows - middle;
    eliminate(a, first, middle, middle, sign);
    const Matrix<N> beside = a.block(first, middle, done, end - middle);
    substitute(a.block(first, first, done, done), beside, false, true);
    subtract_product(a.block(middle, middle, below, end - middle),
                     a.block(middle, first, below, done), beside);
    if (middle < last) eliminate(a, middle, last, end, sign);
    return;
  }
  for (size_t k = first; k < last; ++k) {
    N best = magnitude(a[k][k]), place = double(k);
    for (size_t i = k + 1; i < a.rows; ++i) {
      const N size = magnitude(a[i][k]);
      if (kIsLarge<N> && __builtin_expect(!any(size > best), 1)) continue;
      place = choose(size > best, double(i), place);
      best = larger(size, best);
    }
    exchange_rows(a, k, place);
    sign = choose(place == double(k), sign, -sign);
    const N pivot = choose(a[k][k] == 0.0, 1.0, a[k][k]);
    for (size_t i = k + 1; i < a.rows; ++i) {
      const N factor = a[i][k] = a[i][k] / pivot;
      for (size_t j = k + 1; j < end; ++j) a[i][j] = minus_product(a[i][j], factor, a[k][j]);
    }
  }
}

template <class N>
struct Pivoting {
  N sign;
  N info;  // The first zero pivot, counted from 1, or else 0.
  Flag<N> invalid;
};

// LU of the square that begins `a`. The columns after it become the solution of L y = P b.
template <class N>
Pivoting<N> factor(const Matrix<N> a, double noise) {
  const size_t n = a.rows;
  const N peak = largest(a.block(0, 0, n, n));
  Pivoting<N> result{1.0, 0.0, !(peak == peak)};
  eliminate(a, 0, n, a.columns, result.sign);
  for (size_t j = n; j-- > 0;) {
    N subtracted = 0.0;
    for (size_t k = 0; k < j; ++k) subtracted = subtracted + magnitude(a[j][k] * a[k][j]);
    // An overflow is no zero, and shows by itself.
    const Flag<N> vanished =
        (magnitude(a[j][j]) < subtracted * noise && subtracted < kInfinite) || a[j][j] == 0.0;
    a[j][j] = choose(vanished, 0.0, a[j][j]);
    result.info = choose(vanished, double(j + 1), result.info);
  }
  return result;
}

// Replaces the upper triangle with U, where a = U^T U. Returns the first minor that is not
// positive, or else 0. Roots are taken last, so that equal rows cancel exactly.
template <class N>
N cholesky_in_place(const Matrix<N> a, N* pivots, double noise) {
  const size_t n = a.rows;
  N info = 0.0;
  for (size_t top = 0; top < n; top += kPanel) {
    const size_t height = n - top < kPanel ? n - top : kPanel;
    for (size_t i = top; i < top + height; ++i) pivots[i] = a[i][i] * noise;
    for (size_t k = 0; k < top; ++k) {
      N factors[kPanel];
      if (height == kPanel) {
        for (size_t i = 0; i < kPanel; ++i) factors[i] = a[k][top + i] / pivots[k];
      } else {
        for (size_t i = 0; i < height; ++i) factors[i] = a[k][top + i] / pivots[k];
      }
      for (size_t i = 0; i < height; ++i) a[top + i][k] = factors[i];
    }
    subtract_product(a.block(top, top, height, n - top), a.block(top, 0, height, top),
                     a.from(0, top));
    for (size_t k = top; k < top + height; ++k) {
      const N pivot = a[k][k];
      const Flag<N> positive = pivot > 0.0 && pivot >= pivots[k] && pivot < kInfinite;
      info = choose(!positive && info == 0.0, double(k + 1), info);
      pivots[k] = pivot;
      for (size_t i = k + 1; i < top + height; ++i) {
        subtract_multiple(a[i] + i, a[k][i] / pivot, a[k] + i, n - i);
      }
    }
  }
  for (size_t i = 0; i < n; ++i) {
    a[i][i] = root(pivots[i]);
    divide(a[i] + i + 1, a[i][i], n - i - 1);
    for (size_t j = 0; j < i; ++j) a[i][j] = 0.0;
  }
  return info;
}

}  // namespace
}  // namespace opferry::kernels
