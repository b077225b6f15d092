// Distances, sampling and neighbour search.
#include "batches.h"
#include "clouds.h"
#include "distances.h"
#include "operator.h"

namespace opferry {
namespace {

template <class T>
class Distances : Operator {
 public:
  explicit Distances(const Attributes& attributes) : norm_(norm_of(attributes.number("p", 2))) {}

  void operator()(const Context& context) const {
    const auto x = context.input<T>(0), y = context.input<T>(1);
    const Shape x_batch = kernels::batch_axes("x", x.shape),
                y_batch = kernels::batch_axes("y", y.shape);
    const Shape batch = kernels::broadcast_batches(x_batch, y_batch);
    if (x.shape.back() != y.shape.back()) {
      throw std::invalid_argument("x and y differ in their number of coordinates");
    }
    const size_t rows = x.shape.end()[-2], columns = y.shape.end()[-2], width = x.shape.back();
    const Shape shape = kernels::followed_by(batch, {int64_t(rows), int64_t(columns)});
    T* const output = required_output<T>(context, 0, shape);
    if (!element_count(shape)) return;

    const auto x_places = kernels::places_in(x_batch, batch),
               y_places = kernels::places_in(y_batch, batch);
    const auto measure = [&](const kernels::Machine& within, size_t first, size_t last) {
      for (size_t i = first; i < last; ++i) {
        kernels::distances(within, norm_,
                           x.data + (x_places.empty() ? i : x_places[i]) * rows * width, rows,
                           y.data + (y_places.empty() ? i : y_places[i]) * columns * width, columns,
                           width, output + i * rows * columns);
      }
    };
    // Threads take whole items of a batch, and share the work on a few.
    const kernels::Machine all = machine(context);
    const size_t count = element_count(batch);
    if (count < 4) return measure(all, 0, count);
    all.for_ranges(count, kernels::kGrain / (rows * columns),
                   [&](size_t first, size_t last) { measure(all.serial(), first, last); });
  }

 private:
  static kernels::Norm norm_of(float p) {
    if (p == 1) return kernels::Norm::kOne;
    if (p == 2) return kernels::Norm::kTwo;
    if (p == INFINITY) return kernels::Norm::kInfinity;
    Attributes::refuse("p", "1, 2 or infinity");
  }

  kernels::Norm norm_;
};

template <class T>
class FarthestPoints : Operator {
 public:
  void operator()(const Context& context) const {
    const kernels::Clouds<T> clouds("x", context.input<T>(0), context.input<int64_t>(1));
    const auto counts = context.input<int64_t>(2), starts = context.input<int64_t>(3);
    if (counts.shape != Shape{int64_t(clouds.count)} || starts.shape != counts.shape) {
      throw std::invalid_argument("counts and starts must have one entry for each cloud");
    }
    kernels::sample_farthest(machine(context), clouds, counts.data, starts.data, [&](size_t count) {
      return required_output<int64_t>(context, 0, {int64_t(count)});
    });
  }
};

template <class T, bool Nearest>
class Neighbors : Operator {
 public:
  explicit Neighbors(const Attributes& attributes)
      : skip_same_(!Nearest && attributes.flag("skip_same", false)) {}

  void operator()(const Context& context) const {
    const kernels::Clouds<T> x("x", context.input<T>(0), context.input<int64_t>(2));
    const kernels::Clouds<T> y("y", context.input<T>(1), context.input<int64_t>(3));
    const int64_t count = single_value<int64_t>(context, 4, "count");
    if (count < 0) throw std::invalid_argument("count must not be negative");
    const T limit = Nearest ? T(INFINITY) : single_value<T>(context, 5, "squared_radius");
    kernels::find_neighbours(
        machine(context), x, y, {Nearest, skip_same_, size_t(count), limit},
        [&](size_t pairs) { return required_output<int64_t>(context, 0, {2, int64_t(pairs)}); });
  }

 private:
  bool skip_same_;
};

template <class T>
void add_for(Domain& domain) {
  constexpr Parameter real = tensor<T>, whole = tensor<int64_t>;
  domain.add<Distances<T>>("Distances", {real, real}, {real});
  domain.add<FarthestPoints<T>>("FarthestPoints", {real, whole, whole, whole}, {whole});
  domain.add<Neighbors<T, true>>("NearestNeighbors", {real, real, whole, whole, whole}, {whole});
  domain.add<Neighbors<T, false>>("RadiusNeighbors", {real, real, whole, whole, whole, real},
                                  {whole});
}

}  // namespace

void add_points(Domain& domain) {
  add_for<float>(domain);
  add_for<double>(domain);
}

}  // namespace opferry
