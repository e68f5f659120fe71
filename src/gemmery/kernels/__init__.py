"""The parts of a kernel, each with its Python beside its device code, and the source that they make together."""
