// Scatters, and the picking by index and by mask that goes with them.
#include "scatter.h"
#include "operator.h"
#include "select.h"

namespace opferry {
namespace {

using kernels::Reduction;

template <class T, bool WithArg>
class Scatter : Operator {
 public:
  explicit Scatter(const Attributes& attributes)
      : axis_(attributes.integer("axis", 0)),
        crop_(attributes.flag("crop", false)),
        reduction_(reduction_of(attributes)) {}

  void operator()(const Context& context) const {
    const auto data = context.input<T>(0);
    const auto indices = context.input<int64_t>(1);
    const auto updates = context.input<T>(2);
    const auto shape = context.optional_input<int64_t>(3);
    const auto rows = context.optional_input<int64_t>(4);
    const auto weights = context.optional_input<T>(5);
    const auto start = context.optional_input<T>(6);
    if (shape && shape->shape.size() != 1) throw std::invalid_argument("shape must have rank 1");
    if (start && start->size != 1) throw std::invalid_argument("start must hold one value");

    kernels::ScatterShapes shapes{
        axis_, crop_, data.shape, indices.shape, updates.shape, {}, {}, {}};
    if (shape) shapes.expand_to.emplace(shape->data, shape->data + shape->size);
    if (rows) shapes.rows = rows->shape;
    if (weights) shapes.weights = weights->shape;
    const kernels::ScatterLayout layout(shapes);

    const kernels::Scatter<T> buffers{reduction_,
                                      data.data,
                                      data.size,
                                      indices.data,
                                      updates.data,
                                      rows ? rows->data : nullptr,
                                      weights ? weights->data : nullptr,
                                      start ? start->data : nullptr,
                                      context.output<T>(0, data.shape),
                                      WithArg ? context.output<int64_t>(1, data.shape) : nullptr};
    kernels::scatter(machine(context), layout, buffers);
  }

 private:
  static Reduction reduction_of(const Attributes& attributes) {
    const std::string name = attributes.text("reduction", "");
    if constexpr (WithArg) {
      if (name == "max") return Reduction::kArgMax;
      if (name == "min") return Reduction::kArgMin;
      Attributes::refuse("reduction", "'min' or 'max'");
    } else {
      const bool propagate_nan = attributes.flag("propagate_nan", true);
      if (name == "sum") return Reduction::kSum;
      if (name == "mean") return Reduction::kMean;
      if (name == "max") return propagate_nan ? Reduction::kMax : Reduction::kMaxAsOrt;
      if (name == "min") return propagate_nan ? Reduction::kMin : Reduction::kMinAsOrt;
      Attributes::refuse("reduction", "'sum', 'mean', 'min' or 'max'");
    }
  }

  int64_t axis_;
  bool crop_;
  Reduction reduction_;
};

template <class T>
class Take : Operator {
 public:
  explicit Take(const Attributes& attributes) : axis_(attributes.integer("axis", 0)) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    const auto indices = context.input<int64_t>(1);
    if (indices.shape.size() != 1) throw std::invalid_argument("indices must have rank 1");
    Shape shape = x.shape;
    const auto axis = shape.begin() + positive_axis(axis_, shape.size());
    const size_t length = std::exchange(*axis, indices.size);
    kernels::take(machine(context), x.data, element_count(Shape(shape.begin(), axis)), length,
                  element_count(Shape(axis + 1, shape.end())), indices.data, indices.size,
                  context.output<T>(0, shape));
  }

 private:
  int64_t axis_;
};

class NonZero1D : Operator {
 public:
  void operator()(const Context& context) const {
    const auto mask = context.input<bool>(0);
    if (mask.shape.size() != 1) throw std::invalid_argument("mask must have rank 1");
    // As bytes, because NumPy lets a bool hold any of them.
    kernels::nonzero(machine(context), reinterpret_cast<const unsigned char*>(mask.data), mask.size,
                     [&](size_t count) { return context.output<int64_t>(0, {1, int64_t(count)}); });
  }
};

template <class T>
void add_for(Domain& domain) {
  const std::vector<Parameter> scatter_inputs{
      tensor<T>, tensor<int64_t>, tensor<T>,               // data, indices, updates
      optional_tensor<int64_t>, optional_tensor<int64_t>,  // shape, rows
      optional_tensor<T>, optional_tensor<T>};             // weights, start
  domain.add<Scatter<T, false>>("Scatter", scatter_inputs, {tensor<T>});
  domain.add<Scatter<T, true>>("ScatterWithArg", scatter_inputs, {tensor<T>, tensor<int64_t>});
  domain.add<Take<T>>("Take", {tensor<T>, tensor<int64_t>}, {tensor<T>});
}

}  // namespace

void add_scatter(Domain& domain) {
  add_for<float>(domain);
  add_for<double>(domain);
  add_for<int32_t>(domain);
  add_for<int64_t>(domain);
  domain.add<NonZero1D>("NonZero1D", {tensor<bool>}, {tensor<int64_t>});
}

}  // namespace opferry
