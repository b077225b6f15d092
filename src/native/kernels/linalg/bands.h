// Eigenvalues and singular values of a large matrix: reflect it to a band of two or three
// diagonals, then chase the band away with shifted QR steps.
#pragma once

#include <type_traits>

#include "jacobi.h"

namespace opferry::kernels {
namespace {

constexpr size_t kMaxStepsPerValue = 40;

// Takes (f, g) to (length, 0).
struct Givens {
  double cosine = 1, sine = 0, length;

  OPFERRY_INLINE Givens(double f, double g) : length(f) {
    const double square = minus_product(g * g, -f, f);
    if (square < kTinySquare) return;
    length = root(square);
    const double reciprocal = length * (1 / square);  // The division need not wait for the root.
    cosine = f * reciprocal;
    sine = g * reciprocal;
  }
};

// Rotations of neighbouring rows of a basis. They are saved up and applied to one strip of columns
// at a time, which stays in the cache for many steps and passes each row on in registers.
class Rotations {
 public:
  explicit Rotations(const Matrix<double>& basis)
      : basis_(basis), log_(1, basis.rows ? 64 * (basis.rows + 1) : 0), end_(log_.data) {}

  // Announces the rotations of rows (first, first + 1) and so on, to (last - 1, last).
  void begin(size_t first, size_t last) {
    if (!basis_.rows) return;
    if (2 * (last - first + 1) > log_.columns - size_t(end_ - log_.data)) flush();
    note(double(first), double(last));
  }

  OPFERRY_INLINE void add(const Givens& turn) {
    if (basis_.rows) note(turn.cosine, turn.sine);
  }

  void flush() {
    apply<double, 1>(apply<Doubles, 1>(apply<Doubles, 4>(0)));
    end_ = log_.data;
  }

 private:
  OPFERRY_INLINE void note(double first, double second) {
    *end_++ = first;
    *end_++ = second;
  }

  template <class V, size_t Count>
  size_t apply(size_t column) const {
    const size_t stride = basis_.stride;
    for (; column + Count * kWidth<V> <= basis_.columns; column += Count * kWidth<V>) {
      for (const double* entry = log_.data; entry != end_;) {
        double* row = basis_[size_t(entry[0])] + column;
        const double* const last = basis_[size_t(entry[1])] + column;
        V carried[Count];
        OPFERRY_UNROLL
        for (size_t k = 0; k < Count; ++k) carried[k] = load<V>(row + k * kWidth<V>);
        for (entry += 2; row != last; row += stride, entry += 2) {
          const V cosine = splat<V>(entry[0]), sine = splat<V>(entry[1]);
          OPFERRY_UNROLL
          for (size_t k = 0; k < Count; ++k) {
            const V next = load<V>(row + stride + k * kWidth<V>);
            store(row + k * kWidth<V>, minus_product(sine * next, -cosine, carried[k]));
            carried[k] = minus_product(cosine * next, sine, carried[k]);
          }
        }
        OPFERRY_UNROLL
        for (size_t k = 0; k < Count; ++k) store(row + k * kWidth<V>, carried[k]);
      }
    }
    return column;
  }

  Matrix<double> basis_;
  OwnedMatrix<double> log_;
  double* end_;
};

// The eigenvalue of [[first, cross], [cross, last]] that is nearer to `last`.
OPFERRY_INLINE double wilkinson_shift(double first, double cross, double last) {
  const double gap = (first - last) / 2;
  return last - cross * cross / (gap + sign_of(gap) * root(gap * gap + cross * cross));
}

// Calls step(first, last, negligible) on the last unreduced block of the band, until the entries
// beside the diagonal are gone. Returns whether it gave up.
template <class Step>
bool deflate(const double* diagonal, const double* beside, size_t n, const Step& step) {
  double negligible = 0;
  for (size_t i = 0; i + 1 < n; ++i) {
    const double size = larger(magnitude(diagonal[i]), magnitude(diagonal[i + 1]));
    negligible = larger(larger(size, magnitude(beside[i])) * (kEpsilon / 4), negligible);
  }
  for (size_t end = n, steps = 0; end > 1;) {
    size_t first = end - 1;
    while (first > 0 && magnitude(beside[first - 1]) > negligible) --first;
    if (first == end - 1) --end;
    else if (++steps > kMaxStepsPerValue * n) return true;
    else step(first, end - 1, negligible);
  }
  return false;
}

// Like expand_reflections, for a square basis and reflectors that begin one column later.
void expand_shifted(const Matrix<double>& basis, const Matrix<double>& packed,
                    const double* weights) {
  if (!basis.rows) return;
  set_identity(basis);
  expand_reflections(basis.from(1, 1), packed.block(0, 1, basis.rows - 1, basis.rows - 1), weights);
}

// One pass over a row of the upper triangle, from its diagonal on: finishes the last reflection,
// row -= v[0] w + w[0] v, and adds the row's share of the product with u to `image`.
OPFERRY_INLINE void update_and_multiply(double* row, const double* v, const double* w,
                                        const double* u, double* image, size_t count) {
  const double v0 = v[0], w0 = w[0], u0 = u[0];
  row[0] -= 2 * v0 * w0;
  const auto visit = [&](size_t j, auto& sum) __attribute__((always_inline)) {
    using V = std::remove_reference_t<decltype(sum)>;
    V x = minus_product(load<V>(row + j), splat<V>(v0), load<V>(w + j));
    x = minus_product(x, splat<V>(w0), load<V>(v + j));
    store(row + j, x);
    store(image + j, minus_product(load<V>(image + j), splat<V>(-u0), x));
    sum = minus_product(sum, -x, load<V>(u + j));
  };
  // Counted from the end, so that the vectors of every row fall on the same columns.
  double rest = row[0] * u0;
  size_t j = 1;
  for (; (count - j) % kStep; ++j) visit(j, rest);
  Doubles sum{};
  for (; j < count; j += kStep) visit(j, sum);
  image[0] += rest + add_lanes(sum);
}

// Reads the upper triangle, and leaves the reflectors in it.
void tridiagonalise(const Matrix<double> a, double* diagonal, double* beside, double* weights) {
  const size_t n = a.rows;
  const OwnedMatrix<double> work(4, n);
  double *v = work[0], *w = work[1], *u = work[2], *image = work[3];
  for (size_t j = 0; j < n; ++j) v[j] = w[j] = 0;
  for (size_t k = 0; k < n; ++k) {
    subtract_multiple(a[k] + k, v[k], w + k, n - k);
    subtract_multiple(a[k] + k, w[k], v + k, n - k);
    diagonal[k] = a[k][k];
    const size_t next = k + 1, rest = n - next;
    if (!rest) break;
    const double weight = weights[k] = make_reflector(a[k] + next, rest);
    beside[k] = a[k][next];
    for (size_t j = next; j < n; ++j) u[j] = a[k][j], image[j] = 0;
    u[next] = 1;
    for (size_t i = next; i < n; ++i)
      update_and_multiply(a[i] + i, v + i, w + i, u + i, image + i, n - i);
    multiply(image + next, weight, rest);
    subtract_multiple(image + next, dot(image + next, u + next, rest) * weight / 2, u + next, rest);
    double *const old_v = v, *const old_w = w;
    v = u, w = image, u = old_v, image = old_w;
  }
}

bool diagonalise(const Matrix<double> a, double* d, const Matrix<double> basis) {
  const size_t n = a.rows;
  const OwnedMatrix<double> work(2, n);
  double *const e = work[0], *const weights = work[1];
  tridiagonalise(a, d, e, weights);
  expand_shifted(basis, a, weights);
  Rotations rotations(basis);
  const bool failed = deflate(d, e, n, [&](size_t first, size_t last, double) {
    rotations.begin(first, last);
    if (first) e[first - 1] = 0;
    // The shift stays in `pivot`, which keeps the chain from one rotation to the next short.
    double pivot = d[first] - wilkinson_shift(d[last - 1], e[last - 1], d[last]);
    double cosine = 1, sine = 1, moved = 0;
    for (size_t k = first; k < last; ++k) {
      const double cross = cosine * e[k];
      const Givens turn(pivot, sine * e[k]);
      rotations.add(turn);
      if (k > first) e[k - 1] = turn.length;
      cosine = turn.cosine, sine = turn.sine;
      const double own = d[k] - moved;
      const double mixed = minus_product(2 * cross * cosine, own - d[k + 1], sine);
      moved = sine * mixed;
      d[k] = own + moved;
      pivot = minus_product(-cross, -cosine, mixed);
    }
    d[last] -= moved;
    e[last - 1] = pivot;
  });
  rotations.flush();
  return failed;
}

// Makes x lower bidiagonal. The reflectors of its rows stay in x, and those of its columns go to
// the rows of `across`.
void bidiagonalise(const Matrix<double> x, const Matrix<double> across, double* diagonal,
                   double* beside, double* row_weights, double* column_weights) {
  const size_t n = x.rows, width = x.columns;
  const OwnedMatrix<double> work(2, width);
  double *pending = work[0], *gathered = work[1];
  // Each step reads the matrix once. The last reflection of the columns is finished on the way:
  // row i still lacks -share(i) * pending.
  for (size_t k = 0; k < n; ++k) {
    const size_t next = k + 1, rest = width - next;
    if (k) subtract_multiple(x[k] + k, 1.0, pending + k, width - k);
    row_weights[k] = make_reflector(x[k] + k, width - k);
    diagonal[k] = x[k][k];
    if (next == n) break;
    for (size_t j = next; j < width; ++j) gathered[j] = 0;
    double* const column = across[k];
    for (size_t i = next; i < n; ++i) {
      if (k) subtract_multiple(x[i] + k, across[k - 1][i], pending + k, width - k);
      reflect_row(x[i] + k, x[k] + k, row_weights[k], width - k);
      column[i] = x[i][k];
      if (i > next) subtract_multiple(gathered + next, -column[i], x[i] + next, rest);
    }
    const double head = column[next];
    const double weight = column_weights[k] = make_reflector(column + next, n - next);
    beside[k] = column[next];
    // The reflector is the column divided by (head - image), and so is what was gathered with it.
    multiply(gathered + next, weight == 0 ? 0 : weight / (head - beside[k]), rest);
    subtract_multiple(gathered + next, -weight, x[next] + next, rest);
    double* const spare = pending;
    pending = gathered, gathered = spare;
  }
}

bool decompose(const Matrix<double> x, double* d, const Matrix<double> left,
               const Matrix<double> right) {
  const size_t n = x.rows;
  const OwnedMatrix<double> work(3, n), across(n, n);
  double* const e = work[0];
  bidiagonalise(x, across, d, e, work[1], work[2]);
  if (right.rows) expand_reflections(right, x, work[1]);
  expand_shifted(left, across, work[2]);

  Rotations lefts(left), rights(right.block(0, 0, right.rows ? n : 0, right.columns));
  const bool failed = deflate(d, e, n, [&](size_t first, size_t last, double negligible) {
    lefts.begin(first, last);
    rights.begin(first, last);
    if (first) e[first - 1] = 0;
    bool singular = false;
    for (size_t k = first; k <= last; ++k) {
      if (magnitude(d[k]) <= negligible) d[k] = 0, singular = true;
    }
    if (singular) {
      // A step without a shift, in Demmel and Kahan's form, moves a zero to the end exactly.
      Givens one(1, 0), other(1, 0);
      for (size_t k = first; k < last; ++k) {
        one = Givens(d[k] * one.cosine, e[k]);
        if (k > first) e[k - 1] = other.sine * one.length;
        other = Givens(other.cosine * one.length, d[k + 1] * one.sine);
        d[k] = other.length;
        lefts.add(one);
        rights.add(other);
      }
      e[last - 1] = d[last] * one.cosine * other.sine;
      d[last] *= one.cosine * other.cosine;
      return;
    }
    const double before = d[last - 1], between = e[last - 1];
    const double above = last - 1 > first ? e[last - 2] : 0;
    const double shift = wilkinson_shift(before * before + above * above, before * between,
                                         d[last] * d[last] + between * between);
    double f = d[first] * d[first] - shift, g = d[first] * e[first];
    double own = d[first], cross = e[first];
    for (size_t k = first; k < last; ++k) {
      const Givens one(f, g);
      if (k > first) e[k - 1] = one.length;
      const Givens other(minus_product(one.cosine * own, -one.sine, cross), one.sine * d[k + 1]);
      d[k] = other.length;
      const double upper = one.cosine * cross - one.sine * own, lower = one.cosine * d[k + 1];
      const double following = k + 1 < last ? e[k + 1] : 0;
      f = minus_product(other.cosine * upper, -other.sine, lower);
      g = other.sine * following;
      own = other.cosine * lower - other.sine * upper;
      cross = other.cosine * following;
      lefts.add(one);
      rights.add(other);
    }
    e[last - 1] = f;
    d[last] = own;
  });
  lefts.flush();
  rights.flush();
  for (size_t i = 0; i < n; ++i) {
    if (d[i] < 0 && right.rows) multiply(right[i], -1.0, right.columns);
    d[i] = magnitude(d[i]);
  }
  sort_spectrum(d, n, false, left, right);
  return failed;
}

}  // namespace
}  // namespace opferry::kernels
