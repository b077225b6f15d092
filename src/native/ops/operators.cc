// The operators of domain "opferry", version 1, as docs/format.rst specifies them.
#include <opferry/kernel.h>

#include <cstdlib>

#include "elementwise.h"
#include "scatter.h"
#include "select.h"
#include "variance.h"

namespace opferry {
namespace {

using kernels::Reduction;

// Chooses the SIMD path when a session is created.
class Operator {
 protected:
  kernels::Machine machine(const Context& context) const {
    return {simd_, [&context](size_t count, const kernels::Machine::Task& task) {
              context.parallel_for(count, task);
            }};
  }

 private:
  static const char* requested_path() {
    const char* name = std::getenv("OPFERRY_SIMD");
    return name ? name : "";
  }

  const kernels::Simd& simd_ = kernels::find_simd(requested_path());
};

template <class T>
class Log : Operator {
 public:
  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    kernels::log(machine(context), x.data, context.output<T>(0, x.shape), x.size);
  }
};

template <class T>
class LeakyRelu : Operator {
 public:
  explicit LeakyRelu(const Attributes& attributes) : alpha_(attributes.number("alpha", 0.01f)) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    kernels::leaky_relu(machine(context), x.data, context.output<T>(0, x.shape), x.size, alpha_);
  }

 private:
  T alpha_;
};

template <class T>
class Variance : Operator {
 public:
  explicit Variance(const Attributes& attributes)
      : axes_(attributes.integers("axes", {})),
        correction_(attributes.number("correction", 0)),
        empty_(attributes.number("empty", NAN)),
        keepdims_(attributes.flag("keepdims", true)),
        root_(attributes.flag("root", false)) {
    if (!std::isfinite(correction_)) Attributes::refuse("correction", "finite");
  }

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    const auto reduced = kernels::reduced_axes(axes_, x.shape.size());
    const Shape shape = kernels::reduced_shape(x.shape, reduced, keepdims_);
    T* result = context.output<T>(0, shape);
    T* mean = context.output<T>(1, shape);
    kernels::variance(machine(context), x, reduced, correction_, root_, empty_, result, mean);
  }

 private:
  std::vector<int64_t> axes_;
  float correction_, empty_;
  bool keepdims_, root_;
};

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
void add_operators(Domain& domain) {
  const std::vector<Parameter> scatter_inputs{
      tensor<T>, tensor<int64_t>, tensor<T>,               // data, indices, updates
      optional_tensor<int64_t>, optional_tensor<int64_t>,  // shape, rows
      optional_tensor<T>, optional_tensor<T>};             // weights, start
  domain.add<Scatter<T, false>>("Scatter", scatter_inputs, {tensor<T>});
  domain.add<Scatter<T, true>>("ScatterWithArg", scatter_inputs, {tensor<T>, tensor<int64_t>});
  domain.add<Take<T>>("Take", {tensor<T>, tensor<int64_t>}, {tensor<T>});
  if constexpr (std::is_floating_point_v<T>) {
    domain.add<Log<T>>("Log", {tensor<T>}, {tensor<T>});
    domain.add<LeakyRelu<T>>("LeakyRelu", {tensor<T>}, {tensor<T>});
    domain.add<Variance<T>>("Variance", {tensor<T>}, {tensor<T>, optional_tensor<T>});
  }
}

}  // namespace
}  // namespace opferry

OPFERRY_OPERATORS("opferry", domain) {
  opferry::add_operators<float>(domain);
  opferry::add_operators<double>(domain);
  opferry::add_operators<int32_t>(domain);
  opferry::add_operators<int64_t>(domain);
  domain.add<opferry::NonZero1D>("NonZero1D", {opferry::tensor<bool>}, {opferry::tensor<int64_t>});
}

// The values that OPFERRY_SIMD may take on this processor, fastest first, separated by spaces.
OPFERRY_EXPORT const char* OpferrySimdPaths() { return opferry::kernels::simd_names().c_str(); }
