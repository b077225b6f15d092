#include "blocked.h"

#include <Eigen/QR>

namespace Eigen::blocked {
namespace {

using Columns = Map<MatrixXd, Unaligned, OuterStride<>>;

Columns transposed(const Rows& a) {
  return Columns(a.data, Index(a.columns), Index(a.rows), OuterStride<>(Index(a.stride)));
}

}  // namespace

void triangulate(const Rows& columns, double* weights) {
  Columns a = transposed(columns);
  const HouseholderQR<Ref<MatrixXd>> qr(a);
  VectorXd::Map(weights, qr.hCoeffs().size()) = qr.hCoeffs();
}

void reflect(const Rows& y, const Rows& reflectors, const double* weights, bool from_identity) {
  Columns target = transposed(y), vectors = transposed(reflectors);
  const Ref<MatrixXd> packed(vectors);
  const VectorXd coefficients = VectorXd::Map(weights, packed.cols());
  const HouseholderSequence<Ref<MatrixXd>, VectorXd> q(packed, coefficients);
  // Eigen skips the zeros of an identity only if it is square.
  (from_identity ? q : q.transpose())
      .applyThisOnTheLeft(target, from_identity && y.rows == y.columns);
}

}  // namespace Eigen::blocked
