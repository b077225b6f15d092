// The loops of point_loops.h, compiled once for each instruction set, with OPFERRY_POINTS as their
// name. As in simd/path.cc, everything must have internal linkage.
#include "distances.h"
#include "farthest.h"
#include "search.h"

namespace opferry::kernels {

template <class T>
static constexpr PointLoops<T> kLoops{kPanelWidth<T>, distances<T>, farthest<T>, nearest<T>,
                                      within<T>};

const Points OPFERRY_POINTS = {kLoops<float>, kLoops<double>};

}  // namespace opferry::kernels
