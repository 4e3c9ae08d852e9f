"""What the client does for the precisions "int8" and "int4". The quantizing itself is part of each plan."""
