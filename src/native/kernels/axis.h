#pragma once

#include <opferry/tensor.h>

namespace opferry::kernels {

// A tensor as [outer, length, inner]: outer * inner series along one axis.
struct Along {
  size_t axis, outer, length, inner;

  Along(const Shape& shape, int64_t given)
      : axis(positive_axis(given, shape.size())),
        outer(element_count(Shape(shape.begin(), shape.begin() + axis))),
        length(shape[axis]),
        inner(element_count(Shape(shape.begin() + axis + 1, shape.end()))) {}

  // Where a series begins, in a tensor that has this length along the axis.
  size_t start(size_t series, size_t its_length) const {
    return series / inner * its_length * inner + series % inner;
  }
};

}  // namespace opferry::kernels
