"""An H100 that is not there: CUDA tensors live in host memory, and their kernels run on the CPU."""
