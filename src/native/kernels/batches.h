// Batch axes that broadcast, before the last two axes of two operands.
#pragma once

#include <opferry/tensor.h>

#include <algorithm>

namespace opferry::kernels {

inline Shape batch_axes(const char* name, const Shape& shape) {
  if (shape.size() < 2) {
    throw std::invalid_argument(std::string(name) + " " + to_string(shape) +
                                " must have rank 2 or more");
  }
  return Shape(shape.begin(), shape.end() - 2);
}

inline Shape broadcast_batches(Shape first, Shape second) {
  const std::string given = to_string(first) + " and " + to_string(second);
  if (first.size() < second.size()) first.swap(second);
  for (size_t i = 0, at = first.size() - second.size(); i < second.size(); ++i, ++at) {
    if (first[at] == 1) first[at] = second[i];
    if (second[i] != 1 && second[i] != first[at]) {
      throw std::invalid_argument("the batch axes " + given + " do not broadcast");
    }
  }
  return first;
}

// For each item of `batch`, the place of its matrix in an operand. Empty if that is its own place.
inline std::vector<size_t> places_in(const Shape& operand, const Shape& batch) {
  if (element_count(operand) == element_count(batch)) return {};
  std::vector<size_t> places(1);
  size_t stride = 1;
  for (size_t back = 1; back <= batch.size(); ++back) {
    const size_t own = back <= operand.size() ? operand[operand.size() - back] : 1;
    const size_t count = places.size(), step = own == 1 ? 0 : stride;
    places.resize(count * batch[batch.size() - back]);
    for (size_t i = count; i < places.size(); ++i) places[i] = places[i - count] + step;
    stride *= own;
  }
  return places;
}

inline Shape followed_by(Shape batch, const Shape& last) {
  for (int64_t length : last) batch.push_back(length);
  return batch;
}

}  // namespace opferry::kernels
