// Householder reflections, with LAPACK's signs. Everything here is transposed: a column of the
// matrix is a row in memory. Entries must be near 1 or below, so that no square overflows.
#pragma once

#include "blocked.h"
#include "products.h"

namespace opferry::kernels {
namespace {

constexpr double kTinySquare = 1e-290;

// Replaces x[0] with the image of x, and the rest with the reflector after its leading 1.
// Returns the reflector's weight.
template <class N>
N make_reflector(N* x, size_t count) {
  const N head = x[0], tail = dot(x + 1, x + 1, count - 1);
  const Flag<N> done = tail < kTinySquare;
  const N image = -sign_of(head) * root(head * head + tail);
  multiply(x + 1, choose(done, 0.0, 1.0 / (head - image)), count - 1);
  x[0] = choose(done, head, image);
  return choose(done, 0.0, (image - head) / image);
}

template <class N>
OPFERRY_INLINE void reflect_row(N* y, const N* reflector, const N& weight, size_t count) {
  const N overlap = (y[0] + dot(y + 1, reflector + 1, count - 1)) * weight;
  y[0] = y[0] - overlap;
  subtract_multiple(y + 1, overlap, reflector + 1, count - 1);
}

OPFERRY_INLINE Eigen::blocked::Rows rows_of(const Matrix<double>& a) {
  return {a.data, a.rows, a.columns, a.stride};
}

// LAPACK's geqrf: leaves R and the reflectors packed together.
template <class N>
void triangulate(const Matrix<N> a, N* weights) {
  if constexpr (kIsLarge<N>) {
    Eigen::blocked::triangulate(rows_of(a), weights);
  } else {
    for (size_t k = 0; k < a.rows && k < a.columns; ++k) {
      weights[k] = make_reflector(a[k] + k, a.columns - k);
      for (size_t i = k + 1; i < a.rows; ++i) {
        reflect_row(a[i] + k, a[k] + k, weights[k], a.columns - k);
      }
    }
  }
}

// The same for columns of any size. R's column i is left divided by scales[i].
template <class N>
void triangulate_scaled(const Matrix<N> a, N* weights, N* scales) {
  for (size_t i = 0; i < a.rows; ++i) {
    const N peak = largest(a.block(i, 0, 1, a.columns));
    scales[i] = scale_of(choose(peak == peak, peak, 1.0));
    multiply(a[i], 1.0 / scales[i], a.columns);
  }
  triangulate(a, weights);
}

// Fills q with the first columns of the product of the reflections.
template <class N>
void expand_reflections(const Matrix<N> q, const Matrix<N> reflectors, const N* weights) {
  set_identity(q);
  if constexpr (kIsLarge<N>) {
    if (reflectors.rows) Eigen::blocked::reflect(rows_of(q), rows_of(reflectors), weights, true);
  } else {
    for (size_t k = reflectors.rows; k-- > 0;) {
      for (size_t i = k; i < q.rows; ++i) {
        reflect_row(q[i] + k, reflectors[k] + k, weights[k], q.columns - k);
      }
    }
  }
}

}  // namespace
}  // namespace opferry::kernels
