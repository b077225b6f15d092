#pragma once

#include <opferry/tensor.h>

#include <vector>

#include "machine.h"

namespace opferry::kernels {

// Which of `rank` axes a list names. An empty list names all.
std::vector<bool> reduced_axes(const std::vector<int64_t>& axes, size_t rank);

Shape reduced_shape(const Shape& shape, const std::vector<bool>& reduced, bool keepdims);

// Writes the variance, or with `root` the standard deviation; of no values, that is `empty`.
// `mean` may be null.
template <class T>
void variance(const Machine& machine, const Tensor<T>& x, const std::vector<bool>& reduced,
              double correction, bool root, double empty, T* result, T* mean);

}  // namespace opferry::kernels
