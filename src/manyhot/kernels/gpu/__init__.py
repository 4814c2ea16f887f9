"""Triton kernels, under the names of the CPU's. Their launchers take torch tensors.

Triton's interpreter accepts more than its compiler, so kernels keep to these rules:

- An integer argument equal to 1 arrives as a constant, without methods. Convert it by `tl.cast`.
- A float argument would be rounded to float32, so it travels as `bits_of(number)`.
- No result may depend on the order in which programs run.
"""
