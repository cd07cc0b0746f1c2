"""Generating machine code from Python through LLVM. It knows nothing of attention."""
