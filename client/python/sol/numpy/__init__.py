"""The NumPy adapter: runs a function on arrays that only note what is done to them, and compiles that."""
