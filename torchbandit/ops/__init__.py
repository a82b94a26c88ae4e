"""Hot operations: a short torch reference each, and a Triton kernel in `ops.triton`."""
