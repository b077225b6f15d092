// Selection by rank, and scans along an axis.
#include "order.h"
#include "operator.h"
#include "scans.h"

namespace opferry {
namespace {

template <class T>
class Select : Operator {
 public:
  explicit Select(const Attributes& attributes)
      : axis_(attributes.integer("axis", -1)),
        propagate_nan_(attributes.flag("propagate_nan", false)) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    const auto ranks = context.input<int64_t>(1);
    const kernels::Along along(x.shape, axis_);
    const bool shared = ranks.shape.size() == 1;
    Shape shape = x.shape;
    if (shared) shape[along.axis] = ranks.shape[0];
    else if (ranks.shape.size() == shape.size()) shape[along.axis] = ranks.shape[along.axis];
    if (!shared && ranks.shape != shape) {
      throw std::invalid_argument("ranks " + to_string(ranks.shape) + " do not match x " +
                                  to_string(x.shape));
    }
    kernels::select_ranks(machine(context), along, x.data,
                          {ranks.data, size_t(shape[along.axis]), shared, propagate_nan_},
                          required_output<T>(context, 0, shape),
                          required_output<int64_t>(context, 1, shape));
  }

 private:
  int64_t axis_;
  bool propagate_nan_;
};

template <class T, auto Kernel>
class Scan : Operator {
 public:
  explicit Scan(const Attributes& attributes) : axis_(attributes.integer("axis", -1)) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    Kernel(machine(context), {x.shape, axis_}, x.data, required_output<T>(context, 0, x.shape));
  }

 private:
  int64_t axis_;
};

template <class T, bool Largest>
class RunningExtreme : Operator {
 public:
  explicit RunningExtreme(const Attributes& attributes) : axis_(attributes.integer("axis", -1)) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0);
    kernels::running_extreme<Largest>(machine(context), {x.shape, axis_}, x.data,
                                      required_output<T>(context, 0, x.shape),
                                      required_output<int64_t>(context, 1, x.shape));
  }

 private:
  int64_t axis_;
};

template <class T>
void add_for(Domain& domain) {
  domain.add<Select<T>>("Select", {tensor<T>, tensor<int64_t>}, {tensor<T>, tensor<int64_t>});
  domain.add<Scan<T, kernels::running_product<T>>>("CumProd", {tensor<T>}, {tensor<T>});
  domain.add<RunningExtreme<T, true>>("CumMax", {tensor<T>}, {tensor<T>, tensor<int64_t>});
  domain.add<RunningExtreme<T, false>>("CumMin", {tensor<T>}, {tensor<T>, tensor<int64_t>});
  if constexpr (std::is_floating_point_v<T>) {
    domain.add<Scan<T, kernels::running_log_sum<T>>>("LogCumSumExp", {tensor<T>}, {tensor<T>});
  }
}

}  // namespace

void add_order(Domain& domain) {
  add_for<float>(domain);
  add_for<double>(domain);
  add_for<int64_t>(domain);
}

}  // namespace opferry
