"""A package, so that its folders do not hide libraries such as `agents` and `kernels`."""
