"""The gradient of a model that is a plain stack of stock layers, without autograd's graph.

`inspection` shows that the model's code can do nothing but call layers, `recording` notes which it calls, and
`stack` runs those calls as `steps`. Whatever one of them does not know is left to autograd.
"""
