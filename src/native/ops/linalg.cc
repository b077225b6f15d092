// Solves and factorisations of batches of matrices.
#include "batches.h"
#include "operator.h"

namespace opferry {
namespace {

using kernels::Linalg;

// Checks the shapes of one call, and fills in its job.
class Call {
 public:
  Call(const Context& context, const kernels::MatrixJob& options)
      : job(options), context_(context) {
    job.a = read(0, "a", a_batch_);
    batch_ = a_batch_;
    rows = job.a.rows, columns = job.a.columns;
  }

  void require_square() const {
    if (rows == columns) return;
    throw std::invalid_argument("a must be square, not " + to_string({rows, columns}));
  }

  // Reads b, and returns its number of columns.
  int64_t right_side() {
    job.b = read(1, "b", b_batch_.emplace());
    if (job.b.rows != job.a.rows) {
      throw std::invalid_argument("a has " + std::to_string(rows) + " rows, but b has " +
                                  std::to_string(job.b.rows));
    }
    batch_ = kernels::broadcast_batches(a_batch_, *b_batch_);
    return job.b.columns;
  }

  // An output whose shape is the batch axes and then `last`.
  template <class T>
  T* output(size_t index, const Shape& last = {}) {
    const Shape shape = kernels::followed_by(batch_, last);
    T* data = context_.output<T>(index, shape);
    has_work_ |= data && element_count(shape);
    return data;
  }

  void result(size_t index, const Shape& last = {}) {
    if (job.is_double) job.results[index] = output<double>(index, last);
    else job.results[index] = output<float>(index, last);
  }

  void run(const kernels::Machine& machine, Linalg::Routine routine) {
    if (!has_work_) return;
    const auto a_places = kernels::places_in(a_batch_, batch_);
    const auto b_places = kernels::places_in(b_batch_.value_or(batch_), batch_);
    job.a.places = a_places.empty() ? nullptr : a_places.data();
    job.b.places = b_places.empty() ? nullptr : b_places.data();
    const size_t longest = std::max({job.a.rows, job.a.columns, job.b.columns, size_t(1)});
    const size_t grain = longest <= kernels::kSmallMatrix ? (512 / longest / longest + 1) * 16
                                                          : 4096 / longest / (job.a.columns + 1);
    machine.for_ranges(element_count(batch_), grain,
                       [&](size_t first, size_t last) { routine(job, first, last); });
  }

  kernels::MatrixJob job;
  int64_t rows, columns;

 private:
  kernels::Matrices read(size_t index, const char* name, Shape& batch) const {
    const auto matrices = [&](const auto& tensor) -> kernels::Matrices {
      batch = kernels::batch_axes(name, tensor.shape);
      return {tensor.data, size_t(tensor.shape.end()[-2]), size_t(tensor.shape.back()), nullptr};
    };
    return job.is_double ? matrices(context_.input<double>(index))
                         : matrices(context_.input<float>(index));
  }

  const Context& context_;
  Shape a_batch_, batch_;
  std::optional<Shape> b_batch_;
  bool has_work_ = false;
};

enum class Kind {
  kInverse,
  kSolve,
  kDeterminant,
  kSolveTriangular,
  kCholesky,
  kQR,
  kEigh,
  kSVD,
  kLeastSquares,
};

// Allocates the outputs of an operator, and returns its routine.
Linalg::Routine prepare(Kind kind, const Context& context, const Linalg& linalg, Call& call) {
  const int64_t m = call.rows, n = call.columns, k = std::min(m, n);
  if (kind != Kind::kQR && kind != Kind::kSVD && kind != Kind::kLeastSquares) call.require_square();
  switch (kind) {
    case Kind::kInverse:
    case Kind::kCholesky:
      call.result(0, {n, n});
      call.job.info = call.output<int32_t>(1);
      return kind == Kind::kInverse ? linalg.solve : linalg.cholesky;
    case Kind::kSolve:
    case Kind::kSolveTriangular:
      call.result(0, {n, call.right_side()});
      return kind == Kind::kSolve ? linalg.solve : linalg.solve_triangular;
    case Kind::kDeterminant:
      for (size_t i = 0; i < 3; ++i) call.result(i);
      return linalg.determinant;
    case Kind::kQR:
      call.result(0, {call.job.full ? m : k, n});
      call.result(1, {m, call.job.full ? m : k});
      return linalg.qr;
    case Kind::kEigh:
      call.result(0, {n});
      call.result(1, {n, n});
      return linalg.eigh;
    case Kind::kSVD:
      call.result(0, {k});
      call.result(1, {m, call.job.full ? m : k});
      call.result(2, {call.job.full ? n : k, n});
      return linalg.svd;
    case Kind::kLeastSquares: break;
  }
  call.job.rcond = single_value<double>(context, 2, "rcond");
  if (!(call.job.rcond >= 0)) throw std::invalid_argument("rcond must be 0 or more");
  call.result(0, {n, call.right_side()});
  call.job.rank = call.output<int64_t>(1);
  return linalg.least_squares;
}

class MatrixOperator : Operator {
 public:
  MatrixOperator(Kind kind, bool is_double, const Attributes& attributes) : kind_(kind) {
    options_.is_double = is_double;
    options_.upper = attributes.flag("upper", false);
    options_.unit = attributes.flag("unit", false);
    options_.full = kind != Kind::kLeastSquares && attributes.flag("full", false);
  }

  void operator()(const Context& context) const {
    const kernels::Machine all = machine(context);
    Call call(context, options_);
    call.run(all, prepare(kind_, context, all.simd.linalg, call));
  }

 private:
  Kind kind_;
  kernels::MatrixJob options_{};
};

template <class T, Kind Which>
struct Typed : MatrixOperator {
  explicit Typed(const Attributes& attributes)
      : MatrixOperator(Which, std::is_same_v<T, double>, attributes) {}
};

template <class T>
void add_for(Domain& domain) {
  constexpr Parameter real = tensor<T>, more = optional_tensor<T>, info = optional_tensor<int32_t>;
  domain.add<Typed<T, Kind::kInverse>>("Inverse", {real}, {real, info});
  domain.add<Typed<T, Kind::kSolve>>("Solve", {real, real}, {real});
  domain.add<Typed<T, Kind::kDeterminant>>("Determinant", {real}, {real, more, more});
  domain.add<Typed<T, Kind::kSolveTriangular>>("SolveTriangular", {real, real}, {real});
  domain.add<Typed<T, Kind::kCholesky>>("Cholesky", {real}, {real, info});
  domain.add<Typed<T, Kind::kQR>>("QR", {real}, {real, more});
  domain.add<Typed<T, Kind::kEigh>>("Eigh", {real}, {real, more});
  domain.add<Typed<T, Kind::kSVD>>("SVD", {real}, {real, more, more});
  domain.add<Typed<T, Kind::kLeastSquares>>("LeastSquares", {real, real, tensor<double>},
                                            {real, optional_tensor<int64_t>});
}

}  // namespace

void add_linalg(Domain& domain) {
  add_for<float>(domain);
  add_for<double>(domain);
}

}  // namespace opferry
