// The routines of linalg.h, compiled once for each instruction set, with OPFERRY_LINALG as their
// name. As in simd/path.cc, everything must have internal linkage.
#include "bands.h"
#include "elimination.h"

namespace opferry::kernels {
namespace {

OPFERRY_INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// Without b, the inverse.
template <class N>
OPFERRY_INLINE void solve(const MatrixJob& job, size_t first, size_t last, size_t n, size_t width) {
  const OwnedMatrix<N> both(n, n + width);
  const Matrix<N> a = both.block(0, 0, n, n), x = both.from(0, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.a, a);
    job.b.data ? group.read(job.b, x) : set_identity(x);
    const Pivoting<N> pivoting = factor<N>(both, noise_level(job));
    substitute(a, x, true, false);
    spoil(x, pivoting.invalid || pivoting.info > 0.0);
    group.write(0, x);
    group.write_integer(job.info, pivoting.info);
  }
}

// The usual sizes of geometry get copies without loops, which would cost more than the arithmetic.
template <size_t Size, size_t Width>
__attribute__((flatten)) void solve_fixed(const MatrixJob& job, size_t first, size_t last) {
  solve<Lanes>(job, first, last, Size, Width);
}

template <class N>
void solve(const MatrixJob& job, size_t first, size_t last) {
  const size_t n = job.a.rows, width = job.b.data ? job.b.columns : n;
  if constexpr (!kIsLarge<N> && kFused) {
    if (n == 3 && width == 3) return solve_fixed<3, 3>(job, first, last);
    if (n == 4 && width == 4) return solve_fixed<4, 4>(job, first, last);
  }
  solve<N>(job, first, last, n, width);
}

template <class N>
void determinant(const MatrixJob& job, size_t first, size_t last) {
  const size_t n = job.a.rows;
  const OwnedMatrix<N> a(n, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.a, a);
    const Pivoting<N> pivoting = factor<N>(a, noise_level(job));
    N sign = choose(pivoting.invalid, kNaN, pivoting.sign), product = sign;
    for (size_t i = 0; i < n; ++i) {
      product = product * a[i][i];
      sign = sign * choose(a[i][i] == 0.0, 0.0, sign_of(a[i][i]));
    }
    sign = sign + 0.0;  // Not -0.
    double values[2][kWidth<N>] = {};
    for (size_t k = 0; k < kWidth<N>; ++k) {
      double &value = values[0][k] = lane(product, k), &logarithm = values[1][k];
      if (__builtin_isnormal(value)) {
        if (job.results[2]) logarithm = __builtin_log(magnitude(value));
        continue;
      }
      // A product may leave the range of a double on its way to a result that is inside it.
      logarithm = lane(sign, k) * 0;
      for (size_t i = 0; i < n; ++i) logarithm += __builtin_log(magnitude(lane(a[i][i], k)));
      value = lane(sign, k) * __builtin_exp(logarithm);
    }
    N results[] = {load<N>(values[0]), sign, load<N>(values[1])};
    for (size_t i = 0; i < 3; ++i) group.write(i, {results + i, 1, 1, 1});
  }
}

template <class N>
void solve_triangular(const MatrixJob& job, size_t first, size_t last) {
  const size_t n = job.a.rows, width = job.b.columns;
  const bool by_vector = kIsLarge<N> && width < 4;
  const OwnedMatrix<N> t(by_vector ? 0 : n, n), x(by_vector ? width : n, by_vector ? n : width);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.b, x, Layout(by_vector));
    if (!by_vector) {
      group.read(job.a, t);
      substitute<N>(t, x, job.upper, job.unit);
    } else if constexpr (kIsLarge<N>) {
      for (size_t i = 0; i < width; ++i) {
        const auto run = [&](auto* given) {
          substitute_vector(given, n, x[i], job.upper, job.unit);
        };
        job.is_double ? run(group.template operand<double>(job.a))
                      : run(group.template operand<float>(job.a));
      }
    }
    group.write(0, x, Layout(by_vector));
  }
}

template <class N>
OPFERRY_INLINE void cholesky(const MatrixJob& job, size_t first, size_t last, size_t n) {
  const OwnedMatrix<N> a(n, n), pivots(1, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.a, a, Layout(!job.upper));
    const N info = cholesky_in_place<N>(a, pivots[0], noise_level(job));
    spoil<N>(a, info > 0.0);
    group.write(0, a, Layout(!job.upper));
    group.write_integer(job.info, info);
  }
}

template <size_t Size>
__attribute__((flatten)) void cholesky_fixed(const MatrixJob& job, size_t first, size_t last) {
  cholesky<Lanes>(job, first, last, Size);
}

template <class N>
void cholesky(const MatrixJob& job, size_t first, size_t last) {
  if constexpr (!kIsLarge<N> && kFused) {
    if (job.a.rows == 3) return cholesky_fixed<3>(job, first, last);
    if (job.a.rows == 4) return cholesky_fixed<4>(job, first, last);
  }
  cholesky<N>(job, first, last, job.a.rows);
}

template <class N>
void qr(const MatrixJob& job, size_t first, size_t last) {
  const size_t m = job.a.rows, n = job.a.columns, count = job.full ? m : smaller(m, n);
  const OwnedMatrix<N> a(n, m), q(job.results[1] ? count : 0, m), work(2, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.a, a, kTransposed);
    triangulate_scaled<N>(a, work[0], work[1]);
    if (q.rows) expand_reflections<N>(q, a.block(0, 0, smaller(m, n), m), work[0]);
    const Matrix<N> r = a.block(0, 0, n, count);
    for (size_t i = 0; i < n; ++i) multiply(r[i], work[1][i], smaller(i + 1, count));
    clear_above_diagonal(r);
    group.write(0, r, kTransposed);
    group.write(1, q, kTransposed);
  }
}

// Makes the largest entry of each row positive, and changes the same row of `other` with it.
template <class N>
void orient(const Matrix<N>& basis, const Matrix<N>& other) {
  for (size_t i = 0; i < basis.rows; ++i) {
    N highest = 0.0, deepest = 0.0;
    for (size_t j = 0; j < basis.columns; ++j) {
      highest = larger(basis[i][j], highest);
      deepest = larger(-basis[i][j], deepest);
    }
    const N sign = choose(highest < deepest, -1.0, 1.0);
    multiply(basis[i], sign, basis.columns);
    if (other.rows) multiply(other[i], sign, other.columns);
  }
}

template <class N>
void eigh(const MatrixJob& job, size_t first, size_t last) {
  const size_t n = job.a.rows;
  const OwnedMatrix<N> a(n, n), values(1, n), basis(job.results[1] ? n : 0, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.a, a, Layout(!job.upper));
    for (size_t i = 0; i < n; ++i) {
      for (size_t j = 0; j < i; ++j) a[i][j] = 0.0;
    }
    const Scaling<N> scaling = normalise<N>(a);
    const Flag<N> failed = diagonalise(a, values[0], basis) || scaling.invalid;
    sort_spectrum<N>(values[0], n, true, basis, {});
    orient<N>(basis, {});
    multiply(values[0], choose(failed, kNaN, scaling.scale), n);
    spoil<N>(basis, failed);
    group.write(0, values);
    group.write(1, basis, kTransposed);
  }
}

// The SVD of a job's matrices, with their vectors in rows.
template <class N>
struct Svd {
  const MatrixJob& job;
  const bool tall;
  const size_t count, length;
  const OwnedMatrix<N> x, values, shorter, longer;
  const Matrix<N>&u, &v;

  Svd(const MatrixJob& given, bool vectors)
      : job(given),
        tall(job.a.rows >= job.a.columns),
        count(tall ? job.a.columns : job.a.rows),
        length(tall ? job.a.rows : job.a.columns),
        x(count, length),
        values(1, count),
        shorter(vectors ? count : 0, count),
        longer(!vectors   ? 0
               : job.full ? length
                          : count,
               length),
        u(tall ? longer : shorter),
        v(tall ? shorter : longer) {}

  // Returns the matrices that failed, whose values are NaN.
  Flag<N> compute(const Group<N>& group) const {
    group.read(job.a, x, Layout(tall));
    const Scaling<N> scaling = normalise<N>(x);
    const Flag<N> failed = decompose(x, values[0], shorter, longer) || scaling.invalid;
    multiply(values[0], choose(failed, kNaN, scaling.scale), count);
    return failed;
  }
};

template <class N>
void svd(const MatrixJob& job, size_t first, size_t last) {
  const Svd<N> s(job, job.results[1] || job.results[2]);
  for (Group<N> group(job, first, last); group; ++group) {
    const Flag<N> failed = s.compute(group);
    orient<N>(s.shorter, s.longer);
    spoil(s.u, failed);
    spoil(s.v, failed);
    group.write(0, s.values);
    group.write(1, s.u, kTransposed);
    group.write(2, s.v);
  }
}

// QR is several times cheaper than the SVD. It serves if a bound on the condition number proves
// that the SVD would drop no value. `b` is transposed.
bool solve_if_full_rank(const MatrixJob& job, const Group<double>& group, const Matrix<double>& b) {
  const size_t m = job.a.rows, n = job.a.columns;
  if (m < n || n == 0) return false;
  const OwnedMatrix<double> a(n, m), weights(1, n), inverse(n, n), x(n, b.rows);
  group.read(job.a, a, kTransposed);
  const Scaling<double> scaling = normalise<double>(a);
  triangulate<double>(a, weights[0]);
  const Matrix<double> lower = a.block(0, 0, n, n);
  set_identity<double>(inverse);
  constexpr size_t kStrip = 48;  // The zeros above each strip of columns need no work.
  for (size_t j = 0; j < n; j += kStrip) {
    substitute(lower.from(j, j), inverse.block(j, j, n - j, smaller(kStrip, n - j)), false, false);
  }
  double squares = 0, inverse_squares = 0;
  for (size_t i = 0; i < n; ++i) {
    squares += dot(lower[i], lower[i], i + 1);
    inverse_squares += dot(inverse[i], inverse[i], i + 1);
  }
  if (!(root(squares * inverse_squares) * larger(job.rcond, kEpsilon) < 1)) return false;

  if (b.rows) Eigen::blocked::reflect(rows_of(b), rows_of(a), weights[0], false);
  copy_transposed<double>(b, x);
  const Matrix<double>& upper = inverse;
  copy_transposed(lower, upper);
  substitute<double>(upper, x, true, false);
  for (size_t i = 0; i < n; ++i) multiply(x[i], 1 / scaling.scale, x.columns);
  group.write(0, x);
  group.write_integer(job.rank, double(n));
  return true;
}

template <class N>
void least_squares(const MatrixJob& job, size_t first, size_t last) {
  const size_t m = job.a.rows, n = job.a.columns, width = job.b.columns;
  const Svd<N> s(job, true);
  const OwnedMatrix<N> b(width, m), shares(width, s.count), x(width, n);
  for (Group<N> group(job, first, last); group; ++group) {
    group.read(job.b, b, kTransposed);
    if constexpr (kIsLarge<N>) {
      if (solve_if_full_rank(job, group, b)) continue;
    }
    const Flag<N> failed = s.compute(group);
    N rank = 0.0;
    for (size_t k = 0; k < s.count; ++k) {
      const Flag<N> kept = s.values[0][k] > s.values[0][0] * job.rcond;
      const N weight = choose(kept, -1.0 / s.values[0][k], 0.0);
      rank = rank + choose(kept, 1.0, 0.0);
      for (size_t i = 0; i < width; ++i) shares[i][k] = dot(b[i], s.u[k], m) * weight;
    }
    for (size_t i = 0; i < width; ++i) {
      for (size_t j = 0; j < n; ++j) x[i][j] = 0.0;
    }
    subtract_product<N>(x, shares, s.v);
    spoil<N>(x, failed);
    group.write(0, x, kTransposed);
    group.write_integer(job.rank, choose(failed, -1.0, rank));
  }
}

// The shapes alone choose the method, so a result does not depend on the rest of the batch.
template <Linalg::Routine Small, Linalg::Routine Large>
void by_size(const MatrixJob& job, size_t first, size_t last) {
  const bool small =
      job.a.rows <= kSmallMatrix && job.a.columns <= kSmallMatrix && job.b.columns <= kSmallMatrix;
  (small ? Small : Large)(job, first, last);
}

}  // namespace

#define OPFERRY_BY_SIZE(name) by_size<name<Lanes>, name<double>>

const Linalg OPFERRY_LINALG = {
    OPFERRY_BY_SIZE(solve),
    OPFERRY_BY_SIZE(determinant),
    OPFERRY_BY_SIZE(solve_triangular),
    OPFERRY_BY_SIZE(cholesky),
    OPFERRY_BY_SIZE(qr),
    OPFERRY_BY_SIZE(eigh),
    OPFERRY_BY_SIZE(svd),
    OPFERRY_BY_SIZE(least_squares),
};

}  // namespace opferry::kernels
