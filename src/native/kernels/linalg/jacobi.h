// Jacobi's method, for small matrices: the same rotations in every lane, whatever the values.
// A matrix that has converged is not changed while it waits for the others.
#pragma once

#include "reflections.h"

namespace opferry::kernels {
namespace {

constexpr int kMaxSweeps = 60;
// Beside a largest entry of 1. It ends the chase after rounded zeros.
constexpr double kNegligibleSquare = 1e-120;

// The rotation that makes [[first, cross], [cross, second]] diagonal.
struct Turn {
  LaneFlags active;
  Lanes tangent, cosine, sine;

  OPFERRY_INLINE Turn(const Lanes& first, const Lanes& second, const Lanes& cross,
                      double tolerance) {
    const Lanes square = cross * cross, gap = (second - first) * 0.5;
    active =
        square > larger(magnitude(first * second) * (tolerance * tolerance), kNegligibleSquare);
    tangent = sine = 0.0;
    cosine = 1.0;
    if (!any(active)) return;
    tangent = choose(active, cross / (gap + sign_of(gap) * root(gap * gap + square)), 0.0);
    cosine = 1.0 / root(tangent * tangent + 1.0);
    sine = cosine * tangent;
  }

  OPFERRY_INLINE void apply(Lanes& x, Lanes& y) const {
    const Lanes a = x, b = y;
    x = cosine * a - sine * b;
    y = sine * a + cosine * b;
  }

  OPFERRY_INLINE void apply(const Matrix<Lanes>& a, size_t p, size_t q) const {
    for (size_t j = 0; a.rows && j < a.columns; ++j) apply(a[p][j], a[q][j]);
  }
};

// Calls turn(p, q) on every pair until none is active. Returns the lanes that did not get there.
template <class Function>
OPFERRY_INLINE LaneFlags sweep(size_t n, const Function& turn) {
  LaneFlags active{};
  for (int round = 0; round < kMaxSweeps; ++round) {
    active = LaneFlags{};
    for (size_t p = 0; p < n; ++p) {
      for (size_t q = p + 1; q < n; ++q) active = active || turn(p, q);
    }
    if (!any(active)) break;
  }
  return active;
}

// The eigenvalues of a symmetric matrix, unsorted, and a vector in each row that `basis` has.
LaneFlags diagonalise(const Matrix<Lanes> a, Lanes* values, const Matrix<Lanes> basis) {
  const size_t n = a.rows;
  set_identity(basis);
  for (size_t i = 0; i < n; ++i) values[i] = a[i][i];
  return sweep(n, [&](size_t p, size_t q) {
    const Lanes cross = a[p][q];
    const Turn turn(values[p], values[q], cross, kEpsilon);
    if (!any(turn.active)) return turn.active;
    values[p] = values[p] - turn.tangent * cross;
    values[q] = values[q] + turn.tangent * cross;
    a[p][q] = choose(turn.active, 0.0, cross);
    // Only the upper triangle is kept.
    for (size_t k = 0; k < p; ++k) turn.apply(a[k][p], a[k][q]);
    for (size_t k = p + 1; k < q; ++k) turn.apply(a[p][k], a[k][q]);
    for (size_t k = q + 1; k < n; ++k) turn.apply(a[p][k], a[q][k]);
    turn.apply(basis, p, q);
    return turn.active;
  });
}

// Sorts values, and the rows of two matrices with them.
template <class N>
void sort_spectrum(N* values, size_t n, bool ascending, const Matrix<N>& one,
                   const Matrix<N>& other) {
  for (size_t k = 0; k + 1 < n; ++k) {
    N best = values[k], place = double(k);
    for (size_t i = k + 1; i < n; ++i) {
      const Flag<N> better = ascending ? values[i] < best : values[i] > best;
      place = choose(better, double(i), place);
      best = choose(better, values[i], best);
    }
    exchange_rows(Matrix<N>{values, n, 1, 1}, k, place);
    exchange_rows(one, k, place);
    exchange_rows(other, k, place);
  }
}

// The SVD of a matrix that is no taller than wide: x = left^T diag(values) right. Both bases have
// a vector in each row, or no rows. The values descend.
LaneFlags decompose(const Matrix<Lanes> x, Lanes* values, const Matrix<Lanes> left,
                    const Matrix<Lanes> right) {
  const size_t n = x.rows, width = x.columns;
  // Above the rounding noise of a scalar product of two rows.
  const double tolerance = (root(double(width)) + 2) * kEpsilon;
  set_identity(left);
  const LaneFlags failed = sweep(n, [&](size_t p, size_t q) {
    const Turn turn(dot(x[p], x[p], width), dot(x[q], x[q], width), dot(x[p], x[q], width),
                    tolerance);
    if (!any(turn.active)) return turn.active;
    turn.apply(x, p, q);
    turn.apply(left, p, q);
    return turn.active;
  });
  for (size_t i = 0; i < n; ++i) {
    const Lanes scale = normalise(x.block(i, 0, 1, width)).scale;
    values[i] = root(dot(x[i], x[i], width)) * scale;
  }
  sort_spectrum(values, n, false, left, x);
  if (right.rows) {
    // Dividing the rows by their lengths would not do for those that are zero.
    Lanes weights[kSmallMatrix];
    triangulate(x, weights);
    expand_reflections(right, x, weights);
    for (size_t i = 0; i < n; ++i) multiply(right[i], choose(x[i][i] < 0.0, -1.0, 1.0), width);
  }
  return failed;
}

}  // namespace
}  // namespace opferry::kernels
