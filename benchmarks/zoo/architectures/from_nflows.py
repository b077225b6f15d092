from catalogue import Case, entry, signals
from nflows import distributions, flows, transforms


@entry("density estimation", quick=True)
def spline_flow():
    """Neural spline flow: The log probability of samples."""
    spline = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
        3, 8, num_bins=4, tails="linear", tail_bound=1.5
    )
    layers = transforms.CompositeTransform([transforms.LULinear(3), spline])
    net = flows.Flow(layers, distributions.StandardNormal([3]))
    return Case(net, *signals((6, 3), (11, 3)), lambda net, x: net.log_prob(x))
