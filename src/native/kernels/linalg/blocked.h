// Householder reflections of large matrices, in blocks, by Eigen. See reflections.h.
#pragma once

#include <cstddef>

// Eigen has this name in one build alone, so that no two instruction sets share a function.
namespace Eigen::blocked {

// Row-major, so that Eigen sees its transpose.
struct Rows {
  double* data;
  size_t rows, columns, stride;
};

void triangulate(const Rows& columns, double* weights);
void reflect(const Rows& y, const Rows& reflectors, const double* weights, bool from_identity);

}  // namespace Eigen::blocked
