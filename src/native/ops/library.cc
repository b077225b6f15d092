// The entry points of the library.
#include "operator.h"

OPFERRY_OPERATORS("opferry", domain) {
  opferry::add_elementwise(domain);
  opferry::add_scatter(domain);
  opferry::add_linalg(domain);
  opferry::add_order(domain);
  opferry::add_points(domain);
}

// The values that OPFERRY_SIMD may take on this processor, fastest first, separated by spaces.
OPFERRY_EXPORT const char* OpferrySimdPaths() { return opferry::kernels::simd_names().c_str(); }
