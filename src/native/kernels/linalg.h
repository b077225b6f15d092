// Linear algebra on batches of matrices. linalg/path.cc compiles it once for each instruction set,
// so this header holds no code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opferry::kernels {

// Row-major matrices, one after another.
struct Matrices {
  const void* data;
  size_t rows, columns;
  const size_t* places;  // Which matrix each item reads, or null for its own.
};

// The operands, attributes and outputs of a node. An output that is not wanted is null.
struct MatrixJob {
  bool is_double;  // The type of the operands and results. The arithmetic is always in double.
  Matrices a, b;
  bool upper, unit, full;
  double rcond;
  void* results[3];
  int32_t* info;
  int64_t* rank;
};

// Up to this many rows and columns, each matrix takes one lane of the SIMD registers.
constexpr size_t kSmallMatrix = 16;

struct Linalg {
  // Each handles the items from `first` up to `last`.
  using Routine = void (*)(const MatrixJob& job, size_t first, size_t last);
  Routine solve, determinant, solve_triangular, cholesky, qr, eigh, svd, least_squares;
};

extern const Linalg portable_linalg, avx2_linalg;

}  // namespace opferry::kernels
