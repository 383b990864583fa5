"""The compile cache, for the C++ core and for our kernels."""
