"""Writing LLVM IR as text, and turning it into code that can be called."""
