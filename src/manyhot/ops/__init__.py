"""Public functions: argument checks, autograd and registration with `torch.library`.

A public function checks what shapes and types tell, so it can be traced. The registered operator
behind it checks the values, and then launches kernels.
"""
