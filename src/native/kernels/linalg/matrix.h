// Working matrices, and how they are read from a job and written to it.
#pragma once

#include <new>

#include "../linalg.h"
#include "numbers.h"

namespace opferry::kernels {
namespace {

template <class N>
struct Matrix {
  N* data;
  size_t rows, columns, stride;

  OPFERRY_INLINE N* operator[](size_t row) const { return data + row * stride; }
  OPFERRY_INLINE Matrix block(size_t row, size_t column, size_t height, size_t width) const {
    return {data + row * stride + column, height, width, stride};
  }
  OPFERRY_INLINE Matrix from(size_t row, size_t column) const {
    return block(row, column, rows - row, columns - column);
  }
};

template <class N>
struct OwnedMatrix : Matrix<N> {
  static constexpr std::align_val_t kLine{64};

  OwnedMatrix(size_t height, size_t width) : Matrix<N>{nullptr, height, width, width} {
    // Rows that are an odd number of cache lines apart do not evict each other.
    if (kIsLarge<N> && width > 16) this->stride = (width + 7) / 8 * 8 | 8;
    size_t bytes;
    if (__builtin_mul_overflow(height + 1, this->stride * sizeof(N), &bytes))
      throw std::bad_alloc();
    this->data = static_cast<N*>(::operator new(bytes, kLine));
  }
  OwnedMatrix(const OwnedMatrix&) = delete;
  ~OwnedMatrix() { ::operator delete(this->data, kLine); }
};

template <class N>
void set_identity(const Matrix<N>& a) {
  for (size_t i = 0; i < a.rows; ++i) {
    for (size_t j = 0; j < a.columns; ++j) a[i][j] = 0.0;
    if (i < a.columns) a[i][i] = 1.0;
  }
}

template <class N>
void clear_above_diagonal(const Matrix<N>& a) {
  for (size_t i = 0; i < a.rows; ++i) {
    for (size_t j = i + 1; j < a.columns; ++j) a[i][j] = 0.0;
  }
}

template <class N>
void copy_transposed(const Matrix<N>& source, const Matrix<N>& target) {
  for (size_t i = 0; i < target.rows; ++i) {
    for (size_t j = 0; j < target.columns; ++j) target[i][j] = source[j][i];
  }
}

// Fills the matrices that failed with NaN.
template <class N>
void spoil(const Matrix<N>& a, const Flag<N>& failed) {
  if (!any(failed)) return;
  for (size_t i = 0; i < a.rows; ++i) {
    for (size_t j = 0; j < a.columns; ++j) a[i][j] = choose(failed, kNaN, a[i][j]);
  }
}

// Exchanges row k with row `other`, which is not above it.
template <class N>
OPFERRY_INLINE void exchange_rows(const Matrix<N>& a, size_t k, const N& other) {
  const size_t first = kIsLarge<N> ? size_t(lane(other, 0)) : k + 1;
  const size_t last = kIsLarge<N> ? first + (first > k && first < a.rows) : a.rows;
  for (size_t i = first; i < last; ++i) {
    const Flag<N> chosen = kIsLarge<N> ? !Flag<N>{} : other == double(i);
    if (!any(chosen)) continue;
    N* __restrict upper = a[k], * __restrict lower = a[i];
    for (size_t j = 0, count = a.columns; j < count; ++j) {
      const N x = upper[j], y = lower[j];
      upper[j] = choose(chosen, y, x);
      lower[j] = choose(chosen, x, y);
    }
  }
}

enum Layout { kPlain, kTransposed };

// The cells of a working matrix, in the order in which a job has them.
class Cells {
 public:
  OPFERRY_INLINE Cells(const Matrix<Lanes>& a, Layout layout)
      : count(a.rows * a.columns),
        whole(count / kLanes<double> * kLanes<double>),
        row_(a.data),
        width_(layout ? a.rows : a.columns),
        down_(layout ? 1 : a.stride),
        across_(layout ? a.stride : 1) {}

  OPFERRY_INLINE Lanes& next() {
    if (column_ == width_) column_ = 0, row_ += down_;
    return row_[column_++ * across_];
  }

  const size_t count, whole;  // The second counts those that fill whole vectors.

 private:
  Lanes* row_;
  size_t column_ = 0, width_, down_, across_;
};

// The items of a job that share the lanes of an N. Lanes past the last item repeat it.
template <class N>
class Group {
 public:
  Group(const MatrixJob& job, size_t first, size_t last) : job_(job), first_(first), last_(last) {}

  explicit operator bool() const { return first_ < last_; }
  void operator++() { first_ += kWidth<N>; }
  size_t item(size_t lane) const { return first_ + lane < last_ ? first_ + lane : last_ - 1; }

  template <class T>
  const T* operand(const Matrices& source, size_t lane = 0) const {
    const size_t place = source.places ? source.places[item(lane)] : item(lane);
    return static_cast<const T*>(source.data) + place * source.rows * source.columns;
  }

  void read(const Matrices& source, const Matrix<N>& a, Layout layout = kPlain) const {
    job_.is_double ? read_as<double>(source, a, layout) : read_as<float>(source, a, layout);
  }

  void write(size_t result, const Matrix<N>& a, Layout layout = kPlain) const {
    void* target = job_.results[result];
    if (!target) return;
    if (job_.is_double) return write_as(static_cast<double*>(target), a, layout);
    write_as(static_cast<float*>(target), a, layout);
  }

  template <class Integer>
  void write_integer(Integer* target, const N& value) const {
    for (size_t k = 0; target && k < kWidth<N>; ++k) target[item(k)] = Integer(lane(value, k));
  }

 private:
  static constexpr size_t kHalf = kLanes<double>;

  template <class T>
  void read_as(const Matrices& source, const Matrix<double> a, Layout layout) const {
    const size_t down = layout ? 1 : a.columns, across = layout ? a.rows : 1;
    for (size_t i = 0; i < a.rows; ++i) {
      const T* cells = operand<T>(source) + i * down;
      size_t j = 0;
      for (; j + kHalf <= a.columns; j += kHalf) {
        const auto cell = [&](size_t k) { return cells[(j + k) * across]; };
        store(a[i] + j, layout ? gather_doubles(cell) : load_doubles(cells + j));
      }
      for (; j < a.columns; ++j) a[i][j] = cells[j * across];
    }
  }

  template <class T>
  void write_as(T* target, const Matrix<double> a, Layout layout) const {
    const size_t height = layout ? a.columns : a.rows, width = layout ? a.rows : a.columns;
    const size_t down = layout ? 1 : a.stride, across = layout ? a.stride : 1;
    for (size_t i = 0; i < height; ++i) {
      const double* cells = a.data + i * down;
      T* const row = target + (first_ * height + i) * width;
      size_t j = 0;
      for (; j + kHalf <= width; j += kHalf) {
        const auto cell = [&](size_t k) { return cells[(j + k) * across]; };
        store_as(row + j, layout ? gather_doubles(cell) : load_doubles(cells + j));
      }
      for (; j < width; ++j) row[j] = T(cells[j * across]);
    }
  }

  // A vector's worth of cells from each matrix at a time, exchanged between vectors and lanes.
  template <class T>
  OPFERRY_INLINE void read_as(const Matrices& source, const Matrix<Lanes> a, Layout layout) const {
    const T* given[2 * kHalf];
    OPFERRY_UNROLL
    for (size_t k = 0; k < 2 * kHalf; ++k) given[k] = operand<T>(source, k);
    Cells cells(a, layout);
    for (size_t at = 0; at < cells.whole; at += kHalf) {
      Doubles v[2 * kHalf];
      OPFERRY_UNROLL
      for (size_t k = 0; k < 2 * kHalf; ++k) v[k] = load_doubles(given[k] + at);
      transpose(v), transpose(v + kHalf);
      OPFERRY_UNROLL
      for (size_t k = 0; k < kHalf; ++k) cells.next() = {v[k], v[kHalf + k]};
    }
    for (size_t at = cells.whole; at < cells.count; ++at) {
      cells.next() = {gather_doubles([&](size_t k) { return given[k][at]; }),
                      gather_doubles([&](size_t k) { return given[kHalf + k][at]; })};
    }
  }

  template <class T>
  OPFERRY_INLINE void write_as(T* target, const Matrix<Lanes> a, Layout layout) const {
    Cells cells(a, layout);
    T* wanted[2 * kHalf];
    OPFERRY_UNROLL
    for (size_t k = 0; k < 2 * kHalf; ++k) wanted[k] = target + item(k) * cells.count;
    for (size_t at = 0; at < cells.whole; at += kHalf) {
      Doubles v[2 * kHalf];
      OPFERRY_UNROLL
      for (size_t k = 0; k < kHalf; ++k) {
        const Lanes& cell = cells.next();
        v[k] = cell.low, v[kHalf + k] = cell.high;
      }
      transpose(v), transpose(v + kHalf);
      OPFERRY_UNROLL
      for (size_t k = 0; k < 2 * kHalf; ++k) store_as(wanted[k] + at, v[k]);
    }
    for (size_t at = cells.whole; at < cells.count; ++at) {
      const Lanes& cell = cells.next();
      OPFERRY_UNROLL
      for (size_t k = 0; k < 2 * kHalf; ++k) wanted[k][at] = T(lane(cell, k));
    }
  }

  template <class T>
  static OPFERRY_INLINE void store_as(T* target, Doubles values) {
    store(target, __builtin_convertvector(values, Vector<T, kHalf * sizeof(T)>));
  }

  const MatrixJob& job_;
  size_t first_, last_;
};

}  // namespace
}  // namespace opferry::kernels
