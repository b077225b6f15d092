// The inner loops. simd/path.cc compiles them once for each instruction set, and the processor
// chooses at run time. This header holds no code, because every one of those builds includes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "linalg.h"
#include "point_loops.h"

namespace opferry::kernels {

enum class Reduction {
  kSum,
  kMean,
  kMax,  // A NaN stays.
  kMin,
  kMaxAsOrt,  // As ORT's ScatterElements: the next value replaces a NaN.
  kMinAsOrt,
  kArgMax,  // A NaN never wins, and the first of equals does.
  kArgMin,
};

// A message on its way to a node: where it stands among the messages, and which row it reads.
struct Message {
  uint32_t position, row;
};

// Messages may be read this far past the last one, to prefetch their rows.
constexpr size_t kLookAhead = 12;

// Rows of `width` values, to be reduced node by node. Strides are in elements.
template <class T>
struct Groups {
  Reduction reduction;
  // Each run of messages is sorted by itself. From run i, node n receives messages[b[n]] up to
  // messages[b[n + 1]], where b is bounds + i * bounds_stride.
  const uint32_t* bounds;
  size_t runs, bounds_stride;
  const Message* messages;
  uint32_t message_count;
  size_t width;  // At least kMinRowBytes.
  const T* updates;
  size_t update_stride;
  const T* weights;  // May be null, as may `start` and `arg`.
  size_t weight_stride;
  const T* start;
  const T* data;
  T* output;
  int64_t* arg;
  size_t node_stride;
};

constexpr size_t kMinRowBytes = 16;

// For each of several series: the sums of (x - shift) and of its square.
struct Sums {
  double *shift, *sum, *squares;
};

template <class T>
struct Loops {
  void (*leaky_relu)(const T* x, T* y, size_t count, T alpha);
  // Sets sums[r] from row r.
  void (*sum_rows)(const T* x, size_t rows, size_t width, size_t stride, Sums sums);
  // Adds column c to sums[c].
  void (*sum_columns)(const T* x, size_t rows, size_t width, size_t stride, Sums sums);
  void (*reduce_groups)(const Groups<T>& groups, size_t first_node, size_t last_node);
};

struct Simd {
  const char* name;
  void (*log)(const float* x, float* y, size_t count);
  Loops<float> float32;
  Loops<double> float64;
  const Linalg& linalg;
  const Points& points;
};

extern const Simd portable, avx2, avx512;

}  // namespace opferry::kernels
