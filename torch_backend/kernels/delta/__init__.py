"""The kernels of the gated delta layer and of its gradients. `torch_backend.delta` has the shapes.

They use no tensor cores, so every card runs the same ones with the same bits, and so does Triton's interpreter.
"""
