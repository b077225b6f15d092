#include "scatter_layout.h"

#include <algorithm>

namespace opferry::kernels {
namespace {

[[noreturn]] void refuse(const std::string& message) { throw std::invalid_argument(message); }

Shape padded(Shape shape, size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

Shape broadcast(const char* first_name, const Shape& first, const char* second_name,
                const Shape& second) {
  const size_t rank = std::max(first.size(), second.size());
  Shape result = padded(first, rank);
  const Shape other = padded(second, rank);
  for (size_t i = 0; i < rank; ++i) {
    if (result[i] == 1) result[i] = other[i];
    if (other[i] != 1 && other[i] != result[i]) {
      refuse(std::string(first_name) + " " + to_string(first) + " and " + second_name + " " +
             to_string(second) + " do not broadcast");
    }
  }
  return result;
}

// 0 along an axis of length 1, which is how it broadcasts.
std::vector<size_t> strides_of(const Shape& shape) {
  std::vector<size_t> strides(shape.size());
  size_t stride = 1;
  for (size_t i = shape.size(); i-- > 0; stride *= shape[i]) {
    strides[i] = shape[i] == 1 ? 0 : stride;
  }
  return strides;
}

// Every position in the axes [first, last), in row-major order.
std::vector<Offsets> positions(const Shape& shape, const std::vector<Offsets>& steps, size_t first,
                               size_t last) {
  std::vector<Offsets> result(1);
  for (size_t axis = last; axis-- > first;) {
    const size_t count = result.size();
    result.resize(count * shape[axis]);
    for (size_t i = count; i < result.size(); ++i) result[i] = result[i - count] + steps[axis];
  }
  return result;
}

}  // namespace

ScatterLayout::ScatterLayout(const ScatterShapes& shapes) {
  const Shape& data = shapes.data;
  const size_t rank = data.size(), axis = positive_axis(shapes.axis, rank);
  if (shapes.updates.size() != rank) {
    refuse("updates " + to_string(shapes.updates) + " and data " + to_string(data) +
           " differ in rank");
  }

  Shape messages = shapes.updates;
  if (shapes.rows) {
    if (shapes.rows->size() != 1) refuse("rows " + to_string(*shapes.rows) + " must have rank 1");
    messages[axis] = shapes.rows->front();
  }
  rows_step = messages[axis] != 1;
  if (shapes.weights) messages = broadcast("weights", *shapes.weights, "messages", messages);

  Shape indices = padded(shapes.indices, rank), expanded = shapes.indices;
  if (shapes.expand_to) {
    expanded = broadcast("indices", shapes.indices, "shape", *shapes.expand_to);
  } else if (shapes.indices.size() == 1 && messages.size() == rank) {
    std::swap(indices[axis], indices.back());
    expanded = messages;
    expanded[axis] = indices[axis];
  }
  if (shapes.crop && expanded.size() == messages.size()) {
    for (size_t i = 0; i < messages.size(); ++i) messages[i] = std::min(messages[i], expanded[i]);
  }
  if (expanded != messages) {
    refuse("indices " + to_string(shapes.expand_to ? expanded : shapes.indices) +
           " do not match messages " + to_string(messages));
  }
  bool fits = messages.size() == rank;
  for (size_t i = 0; fits && i < rank; ++i) {
    fits = i == axis || messages[i] <= data[i];
    covers_data &= i == axis || messages[i] == data[i];
  }
  if (!fits) refuse("messages " + to_string(messages) + " do not fit data " + to_string(data));

  node_count = data[axis];
  message_count = messages[axis];
  row_count = shapes.updates[axis];
  size = element_count(messages);
  if (size == 0) return;

  const auto output = strides_of(data), index = strides_of(indices);
  const auto update = strides_of(shapes.updates);
  const auto weight = strides_of(padded(shapes.weights.value_or(Shape{}), rank));
  std::vector<Offsets> steps(rank);
  for (size_t i = 0; i < rank; ++i) steps[i] = {output[i], index[i], update[i], weight[i]};

  size_t row_axis = rank;
  for (; row_axis > axis + 1; width *= messages[--row_axis]) {
    const Offsets& next = steps[row_axis - 1];
    const bool contiguous = next.output == width && next.update == width;
    if (messages[row_axis - 1] != 1 && !(contiguous && !next.index && !next.weight)) break;
  }
  for (size_t i = axis + 1; i < row_axis; ++i) shares_index &= steps[i].index == 0;
  step = steps[axis];
  outer = positions(messages, steps, 0, axis);
  inner = positions(messages, steps, axis + 1, row_axis);
}

}  // namespace opferry::kernels
