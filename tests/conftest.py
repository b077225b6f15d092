import gc
import zlib

import hypothesis

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# An export makes millions of objects, and collecting as often as by default slows it down.
gc.set_threshold(100_000, 10, 20)


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run this share of the slow tests")
    parser.addoption("--part", type=int, default=0, help="which share: any integer")


def pytest_collection_modifyitems(config, items):
    share, part = config.getoption("--one-in"), config.getoption("--part")
    left_out = {
        item
        for item in items
        if item.get_closest_marker("slow") and (zlib.crc32(item.nodeid.encode()) - part) % share
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
