"""The NumPy adapter: traces a function on lazy arrays, and compiles the operations that they record."""
