// One SIMD path: compiled once for each instruction set, with OPFERRY_PATH as its name.
//
// All that is included here must have internal linkage, which rules out the standard library's
// templates. The linker could otherwise keep an AVX copy of a function for the portable path.
#include "../simd.h"
#include "groups.h"
#include "leaky_relu.h"
#include "log.h"
#include "sums.h"

#define OPFERRY_QUOTE(name) #name
#define OPFERRY_NAME(name) OPFERRY_QUOTE(name)

namespace opferry::kernels {

const Simd OPFERRY_PATH = {
    OPFERRY_NAME(OPFERRY_PATH),
    log_floats,
    {leaky_relu<float>, sum_rows<float>, sum_columns<float>, reduce_groups<float>},
    {leaky_relu<double>, sum_rows<double>, sum_columns<double>, reduce_groups<double>},
    OPFERRY_LINALG,
    OPFERRY_POINTS,
};

}  // namespace opferry::kernels
