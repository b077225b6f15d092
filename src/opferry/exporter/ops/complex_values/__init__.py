"""The rules of the pass that writes complex arithmetic on real and imaginary parts."""
