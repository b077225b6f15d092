// Log, LeakyRelu and Variance: one pass over the data.
#include "elementwise.h"
#include "operator.h"
#include "variance.h"

namespace opferry {
namespace {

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

template <class T>
void add_for(Domain& domain) {
  domain.add<Log<T>>("Log", {tensor<T>}, {tensor<T>});
  domain.add<LeakyRelu<T>>("LeakyRelu", {tensor<T>}, {tensor<T>});
  domain.add<Variance<T>>("Variance", {tensor<T>}, {tensor<T>, optional_tensor<T>});
}

}  // namespace

void add_elementwise(Domain& domain) {
  add_for<float>(domain);
  add_for<double>(domain);
}

}  // namespace opferry
