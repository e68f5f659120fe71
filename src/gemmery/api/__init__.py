"""The functions and classes that `import gemmery` offers."""
