"""Where the native operator library and its headers are installed."""

import sys
from pathlib import Path

import opferry

_LIBRARY = {"win32": "opferry_ops.dll", "darwin": "libopferry_ops.dylib"}.get(
    sys.platform, "libopferry_ops.so"
)


def library_path() -> str:
    """Return the path of the shared library that holds the operators of domain ``opferry``.

    Pass it to ``onnxruntime.SessionOptions.register_custom_ops_library``, or to the same call in
    any other language. The library needs no Python, and loads in ONNX Runtime 1.17 or later.

    :return: The absolute path, as a string.
    :raises FileNotFoundError: If opferry was installed without the library.
    """
    return str(_installed(f"lib/{_LIBRARY}"))


def get_include() -> str:
    """Return the folder to give a C++17 compiler (``-I``) for ``#include <opferry/kernel.h>``.

    That header is all that a kernel of your own needs: it links against nothing.

    :return: The absolute path, as a string.
    :raises FileNotFoundError: If opferry was installed without its headers.
    """
    return str(_installed("include/opferry/kernel.h").parents[1])


def _installed(name: str) -> Path:
    # An editable install keeps built files apart from the sources, so the package has two folders.
    for folder in opferry.__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise FileNotFoundError(
        f"opferry was installed without its plugin, and so has no {name}. Install a C++ compiler "
        "(GCC or Clang) and then install opferry again, or install a wheel of opferry."
    )
