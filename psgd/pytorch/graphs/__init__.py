"""A job's forward and backward pass as one graph, which writes the gradient into the result.

`job_graph` captures it, `rewrites` swaps in faster kernels, and `choice` holds it against autograd before it is used.
"""
