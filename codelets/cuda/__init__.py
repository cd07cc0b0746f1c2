"""The attention codelets on GPUs.

- `implementations` declares their implementations, and says which one a device would use.
- `running` is what a worker calls. It puts each new kernel through `self_check` first.
- `cudnn` is the other implementation of the fused passes, and says which tasks that takes.
"""
